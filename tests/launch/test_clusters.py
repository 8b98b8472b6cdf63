"""What each cluster's launcher hands to a stand-in for its client."""

import fcntl
import os
import re
import signal
import sys

import pytest

from k3train.errors import InputError
from k3train.launch import slurm

TRAIN = ["--", "--config", "smoke", "--workdir", "run"]
ON_BUCKET = [*TRAIN[:-1], "gs://bucket/run"]
TPU_VM = ["--tpu", "slice", "--python", sys.executable, "--zone", "z", *TRAIN]
JOBSET = ["--name", "run", "--image", "image", "--hosts", "2", "--chips-per-host", "4"]


@pytest.mark.parametrize("code", [0, 1, 2, 3, 75])
def test_slurm_requeues_unless_the_end_is_final(site, code):
    options = ["--nodes=1", "--ntasks-per-node=2", "--save-seconds=90", "-p", "gpu", "--comment=a b"]
    result = site.launch("slurm", *options, *TRAIN, TRAIN=f"sys.exit({code})")
    assert result.returncode == code
    assert site.given("scontrol") == (["requeue", "7"] if code in (1, 75) else None)
    assert {"--signal=TERM@90", "--requeue"} <= set(site.given("sbatch"))
    assert site.given("sbatch")[-3:] == options[-3:]


def allocated(options, capsys):
    options, _, train = options.partition(" -- ")
    slurm.main(["--print", "--no-check", *options.split(), *TRAIN, *train.split()])
    return " ".join(capsys.readouterr().out.splitlines()[0].split()[5:-1])


@pytest.mark.parametrize(
    "options, nodes, tasks, rest",
    [
        ("", 1, 1, "--gpus-per-node=1 --cpus-per-task=8"),
        ("-N2 --gpus-per-node=h100:8", 2, 8, "--gpus-per-node=h100:8 --cpus-per-task=8"),
        ("-N2 --gpus=16 --ntasks=4", 2, 2, "--gpus-per-node=8 --cpus-per-task=32"),
        ("--ntasks-per-node=4 --gpus-per-task=2 -c5", 1, 4, "--gpus-per-node=8 --cpus-per-task=5"),
        ("--gres=nvme:1,gpu:a100:4", 1, 4, "--gres=nvme:1,gpu:a100:4 --cpus-per-task=8"),
        ("--gres=gpu:2 --cpus-per-gpu=3", 1, 2, "--gres=gpu:2 --cpus-per-gpu=3"),
    ],
)
def test_slurm_reads_each_way_to_ask_for_gpus(capsys, options, nodes, tasks, rest):
    assert allocated(options, capsys) == f"--nodes={nodes} --ntasks-per-node={tasks} {rest}"


@pytest.mark.parametrize(
    "options, message",
    [
        ("--gpus-per-node=8 --ntasks-per-node=3", "evenly"),
        ("--gpus-per-node=8 --gres=gpu:4", "different numbers"),
        ("--gpu-bind=closest", "shares out"),
        ("--nodes=2 --exclusive", "how many GPUs"),
        ("--gpus-per-node=8 -- --cpu-devices=1", "idle"),
    ],
)
def test_slurm_refuses_to_leave_gpus_idle(capsys, options, message):
    with pytest.raises(InputError, match=message):
        allocated(options, capsys)


@pytest.mark.parametrize(
    "option, seconds",
    [
        ("--time=4", 120),
        ("-t4:30", 135),
        ("--time 0:05:00", 150),
        ("--time=0-0:2", 60),
        ("--time=0-1", 300),
        ("--time=UNLIMITED", 300),
        ("--time-min=1", 300),
    ],
)
def test_a_short_job_has_time_to_train_before_it_saves(capsys, option, seconds):
    slurm.main(["--print", "--no-check", *option.split(), *TRAIN])
    assert f"--signal=TERM@{seconds} " in capsys.readouterr().out


def test_tpu_vm_detaches_one_trainer(site):
    assert site.launch("tpu_vm", *TPU_VM, TRAIN="time.sleep(600)").returncode == 0
    try:
        again = site.launch("tpu_vm", *TPU_VM)
    finally:
        os.kill(int((site.folder / "k3train.pid").read_text()), signal.SIGTERM)
    assert again.returncode == 1 and "already running" in again.stderr
    assert site.given("gcloud")[:-1] == [
        "compute",
        "tpus",
        "tpu-vm",
        "ssh",
        "slice",
        "--worker=all",
        "--zone",
        "z",
    ]
    with open(site.folder / "k3train.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    assert site.launch("tpu_vm", *TPU_VM).returncode == 0


def test_tpu_vm_checks_on_the_workers_too(site):
    assert site.launch("tpu_vm", "--no-check", *TPU_VM, CHECK="sys.exit(2)").returncode == 2
    assert site.given("gcloud") and not (site.folder / "k3train.pid").exists()


def create(site, *words):
    result = site.launch("jobset", *JOBSET, *words)
    assert result.returncode == 0, result.stderr
    return site.manifest()


def test_jobset_on_gpus(site):
    words = ["--namespace=team", "--volume", "nfs:/data", "--", "--config", "k3", "--workdir", "/data/run"]
    _, job, pod = create(site, *words)
    (container,) = pod["containers"]
    assert site.given("kubectl") == ["create", "--namespace=team", "--filename=-"]
    assert job["completions"] == job["parallelism"] == 2
    assert " --coordinator run-train-0-0.run:7711 --num-processes 2 " in " ".join(container["command"])
    assert container["command"][-2:] == ["--process-id", "$(PROCESS_ID)"]
    (index,) = (entry for entry in container["env"] if entry["name"] == "PROCESS_ID")
    assert "batch.kubernetes.io/job-completion-index" in index["valueFrom"]["fieldRef"]["fieldPath"]
    assert {"name": "claim-0", "mountPath": "/data"} in container["volumeMounts"]
    assert {"name": "claim-0", "persistentVolumeClaim": {"claimName": "nfs"}} in pod["volumes"]


def test_jobset_on_tpu_slices(site):
    manifest, _, pod = create(site, "--tpu", "tpu-v5p-slice:2x2x2", "--slices", "3", *ON_BUCKET)
    assert site.calls("check")[0][2:4] == ["--devices", "24"]
    assert manifest["spec"]["replicatedJobs"][0]["replicas"] == 3
    assert list(pod["nodeSelector"].values()) == ["tpu-v5p-slice", "2x2x2"]
    command, values = site.pod()
    assert command[-6:] == ["--distributed", *ON_BUCKET[1:], "--config.mesh.replica=3"]
    assert values["JAX_PLATFORMS"] == "tpu,cpu" and "hostNetwork" not in pod


def test_jobset_options_replace_the_defaults(site):
    options = ["--rdma=none", "--no-host-network", "--cpus=90", "--memory=1Ti", "--secret=keys"]
    _, _, pod = create(site, *options, "--env=NCCL_DEBUG=$(PROCESS_ID): 'no'", *ON_BUCKET)
    (container,) = pod["containers"]
    assert container["resources"]["requests"] == {"nvidia.com/gpu": 4, "cpu": 90, "memory": "1Ti"}
    assert container["envFrom"] == [{"secretRef": {"name": "keys"}}] and "hostNetwork" not in pod
    assert site.pod()[1]["NCCL_DEBUG"] == "$(PROCESS_ID): 'no'"


def test_jobset_restarts_by_cause(site):
    manifest, job, _ = create(site, *ON_BUCKET)

    def actions(cause):
        """The message is worded as the Job controller words it."""
        message = f"{cause} matching FailJob rule at index 1"
        rules = manifest["spec"]["failurePolicy"]["rules"]
        return [
            rule["action"] for rule in rules if re.search(rule["onJobFailureMessagePatterns"][0], message)
        ]

    codes = job["podFailurePolicy"]["rules"][1]["onExitCodes"]["values"]
    restart, fail = ["RestartJobSetAndIgnoreMaxRestarts"], ["FailJobSet"]
    by_code = {code: actions(f"Container train for pod a/b failed with exit code {code}") for code in codes}
    assert by_code == {2: fail, 3: fail, 70: fail, 75: restart, 137: restart}
    assert actions("Pod a/b has condition DisruptionTarget") == restart


@pytest.mark.parametrize(
    "words, message",
    [
        (["--volume", "nfs:/data", "--", "--config", "k3", "--workdir", "/database"], "would vanish"),
        (["--name", "My_Run", *ON_BUCKET], "lower-case"),
        (["--slices", "2", *ON_BUCKET], "needs --tpu"),
        (["--tpu", "v5p", *ON_BUCKET], "colon"),
        (["--memory", "512", *ON_BUCKET], "such as 512Gi"),
        ([*ON_BUCKET, "--cpu-devices=2"], "idle"),
    ],
)
def test_jobset_refuses(site, words, message):
    result = site.launch("jobset", *JOBSET, *words)
    assert result.returncode == 2 and message in result.stderr.splitlines()[-1]
    assert site.given("kubectl") is None
