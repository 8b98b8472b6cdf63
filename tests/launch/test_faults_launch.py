"""A job uses all of its GPUs and never the CPUs in their place, and outlives its crashes."""

import fcntl
import re
import signal
import subprocess
import sys

import pytest

TRAIN = ["--", "--config", "smoke", "--workdir", "run"]
SHOW = "print(os.environ.get('JAX_PLATFORMS'), os.environ.get('JAX_LOCAL_DEVICE_IDS'))"
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
SAVE = "os.makedirs(f'run/checkpoints/{attempt}')"
# Three crashes after a checkpoint each, and then crashes with none.
STALLS = f"if attempt <= 3: {SAVE}\n{KILL}"


def create(site, *options):
    options = ["--name=run", "--image=image", "--hosts=2", "--chips-per-host=8", "--volume=nfs:/", *options]
    result = site.launch("jobset", *options, f"--python={sys.executable}", *TRAIN[:-1], f"{site.folder}/run")
    assert result.returncode == 0, result.stderr
    return site.manifest()


def test_a_slurm_job_asks_for_gpus_and_cores_and_names_its_platform(site):
    options = ["--nodes=2", "--ntasks-per-node=8"]
    result = site.launch("slurm", *options, *TRAIN, TRAIN=SHOW, SLURM_LOCALID="5", JAX_PLATFORMS="cpu")
    assert {"--gpus-per-node=8", "--cpus-per-task=8"} <= set(site.given("sbatch"))
    assert result.stdout == "cuda,cpu 5\n"
    result = site.launch("slurm", *options, *TRAIN, "--cpu-devices=1", TRAIN=SHOW)
    assert result.stdout == "cpu None\n" and "gpu" not in " ".join(site.given("sbatch"))


@pytest.mark.parametrize("tasks, shares", [(1, ["0,1,2,3,4,5,6,7"]), (2, ["0,1,2,3", "4,5,6,7"])])
def test_slurm_tasks_share_all_the_gpus_of_a_node(site, tasks, shares):
    options = ["--nodes=2", f"--ntasks-per-node={tasks}", "--gpus-per-node=8"]
    for task, share in enumerate(shares):
        result = site.launch("slurm", *options, *TRAIN, TRAIN=SHOW, SLURM_LOCALID=str(task))
        assert result.stdout == f"cuda,cpu {share}\n"
    assert site.calls("check")[0][2:4] == ["--devices", "16"]


def test_local_processes_share_all_the_gpus(site):
    result = site.launch("local", "--processes=2", *TRAIN, TRAIN=SHOW, CUDA_VISIBLE_DEVICES="4,5,6,7")
    assert sorted(result.stdout.splitlines()) == ["[0] cuda,cpu 0,1", "[1] cuda,cpu 2,3"]


def test_a_jobset_on_gpus_has_what_nccl_needs(site):
    _, _, pod = create(site)
    (container,), (_, values) = pod["containers"], site.pod()
    devices = {"nvidia.com/gpu": 8, "rdma/rdma_shared_device_a": 1}
    assert container["resources"] == {"requests": devices | {"cpu": 64, "memory": "256Gi"}, "limits": devices}
    assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert (pod["hostNetwork"], pod["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in pod["volumes"]
    assert (values["JAX_PLATFORMS"], values["JAX_LOCAL_DEVICE_IDS"]) == ("cuda,cpu", "0,1,2,3,4,5,6,7")


def test_slurm_requeues_after_a_crash(site):
    site.launch("slurm", "--nodes=1", "--ntasks-per-node=1", *TRAIN, TRAIN=KILL)
    assert site.given("scontrol") == ["requeue", "7"]


def test_slurm_gives_up_when_crashes_leave_no_checkpoint(site):
    script = site.launch("slurm", "--print", "--max-restarts=1", *TRAIN).stdout
    for _ in range(10):
        (site.folder / "scontrol.args").unlink(missing_ok=True)
        result = site.run(["sh", "-c", script], TRAIN=STALLS)
        if not site.given("scontrol"):
            break
    assert len(site.calls("train")) == 4 and "no checkpoint since step 3" in result.stderr


def test_local_processes_are_restarted_until_crashes_leave_no_checkpoint(site):
    result = site.launch("local", "--processes=1", *TRAIN, TRAIN=STALLS)
    assert result.returncode == 1 and len(site.calls("train")) == 8


def test_a_tpu_worker_is_restarted(site):
    train = f"{SHOW}\nif attempt == 1: {KILL}"
    site.launch("tpu_vm", "--tpu=slice", f"--python={sys.executable}", *TRAIN, TRAIN=train)
    with open(site.folder / "k3train.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    assert len(site.calls("train")) == 2 and "tpu,cpu" in (site.folder / "k3train.log").read_text()


def attempts_of_a_jobset(site, train):
    """Plays JobSet's controller, for one pod."""
    policy, job, _ = site.manifest()
    policy, (command, values), counted = policy["spec"]["failurePolicy"], site.pod(), 0
    for _ in range(10):
        code = site.run(command, **values, TRAIN=train).returncode
        code = code if code >= 0 else 128 - code
        is_listed = code in job["podFailurePolicy"]["rules"][1]["onExitCodes"]["values"]
        message = f"Container train for pod a/b failed with exit code {code} matching FailJob rule at index 1"
        rules = [x for x in policy["rules"] if re.search(x["onJobFailureMessagePatterns"][0], message)]
        action = rules[0]["action"] if is_listed and rules else "RestartJobSet"
        counted += action == "RestartJobSet"
        if not code or action == "FailJobSet" or counted > policy["maxRestarts"]:
            break
    return len(site.calls("train"))


def test_a_jobset_restarts_until_crashes_leave_no_checkpoint(site):
    create(site, "--max-restarts=1")
    assert attempts_of_a_jobset(site, STALLS) == 5


def test_a_jobset_counts_a_container_that_is_killed_whole(site):
    create(site, "--max-restarts=1")
    (command, values), codes = site.pod(), []
    env = site.env | values | {"TRAIN": "os.killpg(0, signal.SIGKILL)"}
    for _ in range(3):
        codes.append(subprocess.run(command, cwd=site.folder, env=env, start_new_session=True).returncode)
    assert codes == [-signal.SIGKILL, -signal.SIGKILL, 70]


def test_an_evicted_pod_saves_and_is_not_counted(site):
    create(site, "--max-restarts=0")
    command, values = site.pod()
    train = "signal.signal(15, lambda *_: sys.exit(75)); os.kill(os.getppid(), 15); time.sleep(60)"
    assert [site.run(command, **values, TRAIN=train).returncode for _ in range(2)] == [75, 75]
    assert len(site.calls("train")) == 2
