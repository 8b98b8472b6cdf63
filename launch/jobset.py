"""Create a Kubernetes JobSet, one pod a host, that restarts when it is preempted or crashes.

Options that are not listed here go to `kubectl create`.

example:
  k3train launch jobset --name run-a --image IMAGE --hosts 4 --chips-per-host 8 --rdma rdma/ib:1 \\
      -- --config run.py --workdir gs://bucket/runs/a
"""

import argparse
import posixpath
import re
from collections.abc import Sequence
from typing import Any

import yaml

from k3train.launch import common, supervise
from k3train.launch.allocation import CORES_PER_GPU
from k3train.launch.restarts import FINAL, PREEMPTED, say

PORT = 7711
GIB_PER_GPU = 32
# The name in the examples of NVIDIA's Network Operator.
RDMA = "rdma/rdma_shared_device_a:1"
# The whole container was killed, as for want of memory. Its supervisor had counted that beforehand.
KILLED = 137
# JobSet's own count never starts afresh, so it is left only the failures that no supervisor could count.
UNSUPERVISED_FACTOR = 20

_POD_FACTS = {
    "JOBSET_UID": "jobset.sigs.k8s.io/jobset-uid",
    "JOB_INDEX": "jobset.sigs.k8s.io/job-index",
    "PROCESS_ID": "batch.kubernetes.io/job-completion-index",
}


def pair(text: str) -> tuple[str, str]:
    first, _, second = text.partition(":")
    if not first or not second:
        raise argparse.ArgumentTypeError(f"{text!r} is not two parts with a colon between them")
    return first, second


def rdma_devices(text: str) -> dict[str, int]:
    return {} if text == "none" else {pair(text)[0]: common.count(pair(text)[1])}


def variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    if name in _POD_FACTS:
        raise argparse.ArgumentTypeError(f"leave out {name}: the launcher sets it")
    return name, value


def quantity(text: str) -> str:
    # Kubernetes would read 512 as bytes, and 512m as half of one.
    if not re.fullmatch(r"[1-9]\d*(\.\d+)?[MGT]i?", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512Gi")
    return text


def literal(text: str) -> str:
    """Kubernetes expands $(NAME) in a command or a variable, and reads $$ as $."""
    return text.replace("$", "$$")


def command(args: argparse.Namespace) -> list[str]:
    # Naming the coordinator spares the pod jax[k8s], and the API access that it needs. TPUs need neither.
    flags = ["--coordinator", f"{args.name}-train-0-0.{args.name}:{PORT}", "--num-processes", str(args.hosts)]
    supervisor = [*supervise.command(args.python, "pod", args.max_restarts), f"--workdir={args.workdir}"]
    return [
        *map(literal, supervisor),
        "--name=" + "-".join(f"$({name})" for name in _POD_FACTS),
        "--",
        *map(literal, common.train_command(args, *(["--distributed"] if args.tpu else flags))),
        *([] if args.tpu else ["--process-id", "$(PROCESS_ID)"]),
    ]


def environment(args: argparse.Namespace) -> list[dict[str, Any]]:
    on_gpus = {
        "JAX_PLATFORMS": "cuda,cpu",
        "JAX_LOCAL_DEVICE_IDS": common.device_ids(0, args.chips_per_host),
        "NCCL_DEBUG": "WARN",
    }
    values = ({"JAX_PLATFORMS": "tpu,cpu"} if args.tpu else on_gpus) | dict(args.env)
    return [
        *(
            {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}}
            for name, key in _POD_FACTS.items()
        ),
        *({"name": name, "value": literal(value)} for name, value in values.items()),
    ]


def resources(args: argparse.Namespace) -> dict[str, Any]:
    """Cores and memory have no limit, so a pod may use all that its node has to spare."""
    devices = {"google.com/tpu" if args.tpu else "nvidia.com/gpu": args.chips_per_host, **args.rdma}
    gpus = 0 if args.tpu else args.chips_per_host
    host = {
        "cpu": args.cpus or CORES_PER_GPU * gpus,
        "memory": args.memory or (gpus and f"{GIB_PER_GPU * gpus}Gi"),
    }
    return {"requests": devices | {name: size for name, size in host.items() if size}, "limits": devices}


def container(args: argparse.Namespace) -> dict[str, Any]:
    spec = {
        "name": "train",
        "image": args.image,
        "command": command(args),
        "env": environment(args),
        "envFrom": [{"secretRef": {"name": name}} for name in args.secret],
        "resources": resources(args),
        "volumeMounts": [
            {"name": "shm", "mountPath": "/dev/shm"},
            *({"name": f"claim-{i}", "mountPath": path} for i, (_, path) in enumerate(args.volume)),
        ],
    }
    if args.rdma:
        # RDMA pins memory.
        spec["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    if args.host_network:
        # So that no two pods that might listen on it are put on one node.
        spec["ports"] = [{"name": "coordinator", "containerPort": PORT, "hostPort": PORT}]
    return spec


def pod(args: argparse.Namespace) -> dict[str, Any]:
    claims = [{"claimName": claim} for claim, _ in args.volume]
    spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": args.save_seconds,
        "serviceAccountName": args.service_account,
        "containers": [container(args)],
        "volumes": [
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
            *({"name": f"claim-{i}", "persistentVolumeClaim": claim} for i, claim in enumerate(claims)),
        ],
    }
    if args.host_network:
        # With the node's own DNS, the coordinator's name would not resolve.
        spec |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    if args.tpu:
        spec["nodeSelector"] = {
            "cloud.google.com/gke-tpu-accelerator": args.tpu[0],
            "cloud.google.com/gke-tpu-topology": args.tpu[1],
        }
    else:
        spec["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    return spec


def jobset(args: argparse.Namespace) -> dict[str, Any]:
    """A failed pod fails its Job with a message that names the cause, and the JobSet acts on that message."""
    again, final = (PREEMPTED, KILLED), (*FINAL, supervise.GAVE_UP)
    codes = sorted([*again, *final])
    job = {
        "completionMode": "Indexed",
        "completions": args.hosts,
        "parallelism": args.hosts,
        "backoffLimit": 0,
        "podFailurePolicy": {
            "rules": [
                {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                {"action": "FailJob", "onExitCodes": {"operator": "In", "values": codes}},
            ]
        },
        "template": {"spec": pod(args)},
    }
    exits = ["exit code ({}) ".format("|".join(map(str, group))) for group in (again, final)]
    rules = [
        ("interrupted", "RestartJobSetAndIgnoreMaxRestarts", f"DisruptionTarget|{exits[0]}"),
        ("hopeless", "FailJobSet", exits[1]),
    ]
    metadata: dict[str, Any] = {"name": args.name}
    if args.tpu and args.hosts > 1:
        # A slice is a node pool, and each Job needs a whole one.
        metadata["annotations"] = {
            "alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"
        }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": metadata,
        "spec": {
            "network": {"enableDNSHostnames": True},
            "failurePolicy": {
                "maxRestarts": UNSUPERVISED_FACTOR * args.max_restarts,
                # New pods must not resume while old ones are still saving.
                "restartStrategy": "BlockingRecreate",
                "rules": [
                    {
                        "name": name,
                        "action": action,
                        "onJobFailureReasons": ["PodFailurePolicy"],
                        "onJobFailureMessagePatterns": [pattern],
                    }
                    for name, action, pattern in rules
                ],
            },
            "replicatedJobs": [{"name": "train", "replicas": args.slices, "template": {"spec": job}}],
        },
    }


def outlives_pods(workdir: str, mounts: list[str]) -> bool:
    folder = posixpath.normpath(workdir) + "/"
    return common.on_bucket(workdir) or any(folder.startswith(m.rstrip("/") + "/") for m in mounts)


def make_parser(prog: str | None) -> argparse.ArgumentParser:
    parser = common.make_parser(prog, __doc__, python="python3")
    add, count = parser.add_argument, common.count
    add("--name", required=True)
    add("--image", required=True, help="an image with k3train installed")
    add("--hosts", type=count, required=True, metavar="N", help="pods; on TPUs, those of one slice")
    add("--chips-per-host", type=count, required=True, metavar="N", help="the GPUs or TPU chips of a pod")
    add("--tpu", type=pair, metavar="TYPE:TOPOLOGY", help="TPUs on GKE, such as tpu-v5p-slice:4x4x4")
    add("--slices", type=count, default=1, metavar="N", help="TPU slices (default: 1)")
    add(
        "--volume", type=pair, action="append", default=[], metavar="CLAIM:PATH", help="mount a shared volume"
    )
    add("--service-account", default="default", metavar="NAME", help="one that can reach the buckets")
    add("--save-seconds", type=count, default=300, metavar="S", help="from SIGTERM to SIGKILL (default: 300)")
    add("--env", type=variable, action="append", default=[], metavar="NAME=VALUE", help="set in every pod")
    add("--secret", action="append", default=[], metavar="NAME", help="a Secret whose keys become variables")
    add("--cpus", type=count, metavar="N", help=f"a pod's request (default: {CORES_PER_GPU} for each GPU)")
    add("--memory", type=quantity, metavar="SIZE", help=f"the same (default: {GIB_PER_GPU}Gi for each GPU)")
    add(
        "--rdma",
        type=rdma_devices,
        metavar="RESOURCE:N",
        help=f"a pod's RDMA devices, or none (default on several GPU hosts: {RDMA})",
    )
    add(
        "--host-network",
        action=argparse.BooleanOptionalAction,
        help="use the node's network (default on several GPU hosts)",
    )
    return parser


def main(words: Sequence[str], prog: str | None = None) -> int:
    args = common.parse(parser := make_parser(prog), words, pass_on=True)
    common.refuse_cpu_devices(args)
    # A pod's name adds indices and a suffix to it, and must fit in 63 characters.
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", args.name):
        parser.error(
            "--name: use up to 40 lower-case letters, digits and inner hyphens, starting with a letter"
        )
    if args.slices > 1 and not args.tpu:
        parser.error("--slices needs --tpu; for GPUs, raise --hosts")
    if not outlives_pods(args.workdir, [path for _, path in args.volume]):
        parser.error(
            f"--workdir {args.workdir} would vanish with its pod; use a bucket or a path on a --volume"
        )
    if args.slices > 1 and not any(word.startswith("--config.mesh.replica") for word in args.train):
        args.train.append(f"--config.mesh.replica={args.slices}")
    common.check(args, args.slices * args.hosts * args.chips_per_host)

    needs_fabric = args.hosts > 1 and not args.tpu
    if args.host_network is None:
        args.host_network = needs_fabric
    if args.rdma is None:
        args.rdma = rdma_devices(RDMA if needs_fabric else "none")
        if needs_fabric:
            say(f"Each pod asks for {RDMA}. If no node offers that, the pods stay Pending: see --rdma.")
    manifest = yaml.safe_dump(jobset(args), sort_keys=False)
    return common.submit(args, ["kubectl", "create", *args.extra, "--filename=-"], manifest)


if __name__ == "__main__":
    common.run_script(main)
