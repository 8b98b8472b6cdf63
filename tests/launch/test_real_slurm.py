"""The launcher and the sweep on a one-node Slurm, in namespaces that have only a loopback network."""

import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from k3train.cli.main import main
from tests.trainer import runs

pytestmark = pytest.mark.long
pytest_plugins = ["tests.trainer.fixtures"]

LAUNCHER = pathlib.Path(__file__).parents[2] / "launch" / "slurm.py"
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "mungekey", "unshare", "nsenter", "ip")

# A requeued job waits for `cred_expire`, by default two minutes. The node's size is taken on trust.
SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=15
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=32 Gres=gpu:4
PartitionName=all Nodes=localhost Default=YES
"""
# Slurm resolves no address while 127.0.0.1 is the only one. All of it ends when standard input closes.
BOOT = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname localhost
mkdir state spool
for i in 0 1 2 3; do mknod "gpu$i" c 1 3; done
echo "Name=gpu File=$PWD/gpu[0-3]" >gres.conf
mungekey --keyfile=munge.key
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \
    --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
echo up
read -r _
"""
# It trains until it is told to stop, and for three steps more once it has been requeued.
CONFIG = """
import os
import k3train

def get_config():
    config = k3train.get_config("smoke")
    config.model.num_hidden_layers = 2
    config.train.steps = 1_000_000
    config.eval.every = config.checkpoint.every = 0
    if os.environ.get("SLURM_RESTART_COUNT"):
        saved = [int(name) for name in os.listdir(os.environ["CHECKPOINTS"]) if name.isdecimal()]
        config.train.stop_step = max(saved) + 3
    return config
"""
# A stand-in for the trainer, whose second task leaves well after the first.
SLOW_SAVER = """
import os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("training", flush=True)
signal.sigwait([signal.SIGTERM])
time.sleep(2 * int(os.environ["SLURM_PROCID"]))
print("saved", flush=True)
sys.exit(75)
"""
SHOW_GPUS = """
import os
print(*(os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS", "SLURM_CPUS_PER_TASK")))
"""
# It hangs on its first attempt, and is deaf to signals.
HANGS_ONCE = """
import os, signal, time
if not os.environ.get("SLURM_RESTART_COUNT"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("training", flush=True)
    time.sleep(600)
"""
KILL_TASK_1 = """
import os, pathlib, signal
for process in pathlib.Path("/proc").glob("[0-9]*"):
    try:
        words, variables = ((process / name).read_bytes().split(b"\\0") for name in ("cmdline", "environ"))
    except OSError:
        continue
    if words[1:4] == [b"-m", b"k3train", b"train"] and b"SLURM_PROCID=1" in variables:
        os.kill(int(process.name), signal.SIGKILL)
"""


class Cluster:
    def __init__(self, folder, pid):
        self.folder = folder
        self.enter = [
            "nsenter",
            f"--target={pid}",
            "--net",
            "--uts",
            f"--pid=/proc/{pid}/ns/pid_for_children",
        ]
        self.enter += ["--mount", f"--wd={folder}"]

    def run(self, *command, **env):
        env = os.environ | {"SLURM_CONF": str(self.folder / "slurm.conf"), "JAX_PLATFORMS": "cpu"} | env
        result = subprocess.run([*self.enter, *command], env=env, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def stand_in(self, trainer):
        (package := self.folder / "k3train").mkdir()
        (package / "__init__.py").touch()
        (package / "__main__.py").write_text(trainer)

    def job(self):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job")))

    def is_idle(self):
        return not self.run("squeue", "--noheader")

    def wait_until(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            if (self.is_idle() or time.monotonic() > deadline) and not condition():
                pytest.fail("\n".join(path.read_text()[-4000:] for path in self.folder.glob("slurm*.[lo]*")))
            time.sleep(0.3)


@pytest.fixture
def cluster():
    if missing := [name for name in PROGRAMS if shutil.which(name) is None]:
        pytest.skip(f"needs Debian's slurm-wlm and iproute2: {missing[0]} is not installed")
    unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to make namespaces")
    # pytest's own folders are too deep for the name of a socket.
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        env, pipe = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}, subprocess.PIPE
        with subprocess.Popen(
            [*unshare, "sh", "-c", BOOT], cwd=folder, env=env, stdin=pipe, stdout=pipe
        ) as boot:
            assert boot.stdout.readline() == b"up\n"
            yield Cluster(folder, boot.pid)


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_job_saves_before_its_time_limit_requeues_and_finishes(cluster):
    workdir = cluster.folder / "it's a $run"
    metrics = workdir / "metrics.jsonl"
    (cluster.folder / "my run.py").write_text(CONFIG)
    options = ["--nodes=1", "--ntasks-per-node=2", "--time=60", "--save-seconds=1200"]
    train = ["--config", "my run.py", "--workdir", workdir, "--cpu-devices", "1"]
    cluster.run(sys.executable, LAUNCHER, *options, "--", *train, CHECKPOINTS=str(workdir / "checkpoints"))
    job = f"JobId={cluster.job()['JobId']}"

    # However long compiling takes, the limit comes near only once steps are running.
    cluster.wait_until(lambda: metrics.exists() and metrics.stat().st_size)
    cluster.run("scontrol", "update", job, "TimeLimit=20")
    cluster.wait_until(lambda: cluster.job()["Restarts"] == "1")
    cluster.run("scontrol", "update", job, "TimeLimit=60")
    cluster.wait_until(lambda: cluster.job()["JobState"] == "COMPLETED")

    assert cluster.job()["Restarts"] == "1"
    events = [(row["event"], row["step"]) for row in rows(workdir / "events.jsonl")]
    saved = dict(events)["preempt"]
    assert events == [("start", 0), ("preempt", saved), ("resume", saved), ("finish", saved + 3)]
    assert [row["step"] for row in rows(metrics)] == list(range(1, saved + 4))
    (log,) = cluster.folder.glob("slurm-*.out")
    assert re.search(r"tasks? .*: Exited with exit code 75", log.read_text())


def test_scancel_requeues_with_a_signal_and_stops_without(cluster):
    cluster.stand_in(SLOW_SAVER)
    options = ["--nodes=1", "--ntasks-per-node=2", "--no-check", "--output=slurm-job.out"]
    cluster.run(sys.executable, LAUNCHER, *options, "--", "--workdir", "unused")
    log, job = cluster.folder / "slurm-job.out", cluster.job()["JobId"]

    cluster.wait_until(lambda: log.exists() and log.read_text().count("training") == 2)
    cluster.run("scancel", "--signal=TERM", job)
    cluster.wait_until(lambda: log.read_text().count("training") == 4)
    cluster.run("scancel", job)
    cluster.wait_until(lambda: cluster.job()["JobState"] == "CANCELLED")
    assert cluster.job()["Restarts"] == "1" and log.read_text().count("saved") == 4


@pytest.mark.parametrize(
    "options, lines",
    [
        (["--gpus-per-node=4"], [f"{i}: 0,1,2,3 {i} 8" for i in range(4)]),
        (["--gres=gpu:4", "--ntasks-per-node=1"], ["0: 0,1,2,3 0,1,2,3 32"]),
        (["--gpus-per-task=2", "--ntasks=2"], ["0: 0,1,2,3 0,1 16", "1: 0,1,2,3 2,3 16"]),
    ],
)
def test_each_task_sees_all_the_gpus_and_takes_its_share(cluster, options, lines):
    cluster.stand_in(SHOW_GPUS)
    cluster.run(sys.executable, LAUNCHER, *options, "--no-check", "--", "--workdir=unused")
    cluster.wait_until(lambda: cluster.job()["JobState"] == "COMPLETED")
    assert sorted((cluster.folder / "slurm-1.out").read_text().splitlines()) == lines


def test_a_job_whose_gpus_do_not_work_stops_for_good(cluster):
    cluster.run(sys.executable, LAUNCHER, "--ntasks-per-node=2", "--", "--config=smoke", "--workdir=run")
    cluster.wait_until(lambda: cluster.job()["JobState"] == "FAILED")
    assert (cluster.job()["ExitCode"], cluster.job()["Restarts"]) == ("2:0", "0")
    assert not (cluster.folder / "run" / "metrics.jsonl").exists()


def test_a_job_that_hangs_until_its_time_limit_is_requeued(cluster):
    cluster.stand_in(HANGS_ONCE)
    cluster.run(sys.executable, LAUNCHER, "--time=1", "--no-check", "--", "--workdir=run")
    cluster.wait_until(lambda: cluster.job()["JobState"] == "COMPLETED")
    assert cluster.job()["Restarts"] == "1"


def test_a_killed_task_costs_nothing_but_time(cluster, capsys):
    (data := cluster.folder / "set").mkdir()
    (data / "README.md").write_text("A card that must not be trained on: #")
    for split, mark in (("train", "+"), ("validation", "%"), ("test", "@")):
        texts = [f"{mark} document {number} of the set" for number in range(100)]
        pq.write_table(pa.table({"text": texts}), data / f"{split}-00000-of-00001.parquet")
    config = runs.toy_file(cluster.folder / "toy.yaml", data, train={"steps": 100}, eval={"every": 50})
    launch = [sys.executable, "-m", "k3train", "launch", "slurm", "--ntasks-per-node=2", "--"]
    launch += [f"--config={config}", "--cpu-devices=1"]
    killed, unbroken = cluster.folder / "killed", cluster.folder / "unbroken"

    cluster.run(*launch, f"--workdir={killed}")
    cluster.wait_until(lambda: any(killed.glob("checkpoints/*[0-9]")))
    cluster.run(sys.executable, "-S", "-c", KILL_TASK_1)
    cluster.wait_until(lambda: cluster.job()["JobState"] == "COMPLETED")
    assert cluster.job()["Restarts"] == "1" and "resume" in dict(runs.events(killed))
    cluster.run(*launch, f"--workdir={unbroken}")
    cluster.wait_until(cluster.is_idle)
    runs.assert_same_run(killed, unbroken)

    # 30 steps are more than an epoch.
    for step in range(1, 31):
        assert main(["batch", f"--config={config}", f"--workdir={killed}", f"--step={step}"]) == 0
    text = capsys.readouterr().out
    assert text.count("+") > 100 and not set("#%@") & set(text)


def test_a_sweep_runs_as_an_array_and_requeues_only_the_run_that_is_stopped(cluster, corpus):
    config = runs.toy_file(cluster.folder / "toy.yaml", corpus, train={"steps": 60}, eval={"every": 60})
    sweep = [sys.executable, "-m", "k3train", "sweep", f"--config={config}", "--workdir=my sweep", "--json"]
    # The second run saves often, and is otherwise the first one's twin.
    sweep += ["--grid=checkpoint.every=0,1", "--tune=optimizer.peak_lr=1e-2", "--slurm=--time=60", "--jobs=1"]
    sweep += ["--cpu-devices=1"]
    cluster.run(*sweep)
    job = (cluster.folder / "my sweep" / "slurm-job").read_text()
    cluster.run(*sweep)
    assert set(cluster.run("squeue", "--noheader", "--format=%F").split()) == {job}

    cluster.wait_until(lambda: any(cluster.folder.glob("my sweep/runs/every=1,*/checkpoints/2")))
    cluster.run("scancel", "--signal=TERM", f"{job}_1")
    cluster.wait_until(cluster.is_idle)

    results = json.loads(cluster.run(*sweep))
    assert results["waiting"] == 0 and cluster.is_idle()
    folders = [cluster.folder / arm["runs"][0]["workdir"] for arm in results["arms"]]
    assert [[kind for kind, _ in runs.events(folder)] for folder in folders] == [
        ["start", "finish"],
        ["start", "preempt", "resume", "finish"],
    ]
    runs.assert_same_run(*folders)
