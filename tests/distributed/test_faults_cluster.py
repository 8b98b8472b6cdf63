"""What a real cluster does: GPUs to share out, caches that differ, slow starts, and hosts with no GPU."""

import json
import os
import shutil
import subprocess
import sys

import jax
import pytest

from k3train.config.files import load_config
from tests.trainer.commands import ROOT, assert_exit
from tests.trainer.runs import rows, toy_file

pytest_plugins = ["tests.trainer.fixtures"]

GIB = 2**30
# CUDA's driver, as far as k3train asks it. STUB_GPUS has a digit for each GPU that the process sees.
DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return *getenv("STUB_GPUS") ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = strlen(getenv("STUB_GPUS")); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, getenv("STUB_GPUS")[device], 16); return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "NVIDIA H100 80GB HBM3"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)81079 << 20; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 0; return 0; }
"""
# Joins as `train` does, and prints what JAX and XLA then read.
SETTINGS = """
import json, os, sys
import jax, jaxlib.xla_client
from k3train.errors import K3Error
from k3train.runtime.devices import configure_runtime
from k3train.runtime.processes import joined

configure_runtime()
coordinator, count, index = sys.argv[1] or None, *(int(x) if x else None for x in sys.argv[2:])
try:
    with joined(coordinator, count, index, detect=coordinator is None):
        configure_runtime()
except K3Error as error:
    sys.exit(str(error))
print(json.dumps({
    "gpus": jax.config.values["jax_cuda_visible_devices"],
    "cache": jax.config.values["jax_compilation_cache_dir"],
    "fraction": jaxlib.xla_client.generate_pjrt_gpu_plugin_options().get("memory_fraction", 0.75),
    "flags": os.environ["XLA_FLAGS"],
}))
"""
STORAGE_FAILS_IN_ONE_PROCESS = """
import sys
from k3train import storage
from k3train.cli.main import main
from k3train.trainer import inputs

def unreachable(*args):
    raise storage.Unavailable("the bucket cannot be reached")

inputs.open_inputs = unreachable
sys.exit(main())
"""


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """The environment of a host with CUDA's driver and JAX's plugins. JAX itself still finds only CPUs."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    (folder / "jax_plugins").mkdir()
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    if os.path.exists("/dev/nvidiactl"):
        pytest.skip("JAX would use the stand-in for the real driver")
    path = os.pathsep.join([str(folder), str(ROOT)])
    return {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": path, "JAX_PLATFORMS": ""}


def join(commands, *environments, slurm=False):
    coordinator, group = commands.group(2)[1].removeprefix("--coordinator="), []
    for index, env in enumerate(environments):
        words = ["", "", ""] if slurm else [coordinator, len(environments), index]
        if slurm:
            env = env | {"SLURM_JOB_ID": "9", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2"}
            env |= {"SLURM_PROCID": str(index), "SLURM_LOCALID": "0"}
        group.append(commands.start(sys.executable, "-c", SETTINGS, *words, env=env))
    return group


def settings(group):
    assert_exit(group, 0)
    return [json.loads(process.stdout) for process in group]


def test_processes_on_one_host_share_its_gpus_and_get_plans_memory(commands, stand_in, tmp_path):
    env = stand_in | {"STUB_GPUS": "01234567", "JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    first, second = settings(join(commands, env, env | {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}))
    assert (first["gpus"], second["gpus"]) == ("0,1,2,3", "4,5,6,7")
    assert first["fraction"] * 81079 * 2**20 == pytest.approx(76 * GIB) and second["fraction"] == 0.5
    assert first["cache"] == second["cache"] == str(tmp_path) and not list(tmp_path.glob(".shared*"))
    # XLA has read them, and would have ended the process over one that it does not know.
    assert "ragged_all_to_all_one_shot_kernel=false" in first["flags"]


@pytest.mark.long
def test_one_slurm_task_a_node_takes_all_its_gpus_and_no_cache_of_its_own(commands, stand_in, tmp_path):
    nodes = [
        stand_in | {"STUB_GPUS": x, "JAX_COMPILATION_CACHE_DIR": f"{tmp_path}/{x}"} for x in ("012", "345")
    ]
    both = join(commands, *nodes, slurm=True)
    assert [(each["gpus"], each["cache"]) for each in settings(both)] == [("0,1,2", None)] * 2
    assert "The compile cache is off, as process 1" in both[0].output


@pytest.mark.long
def test_a_users_own_choice_of_gpus_stands(commands, stand_in):
    both = join(commands, *(stand_in | {"STUB_GPUS": "012", "JAX_LOCAL_DEVICE_IDS": x} for x in "20"))
    assert [each["gpus"] for each in settings(both)] == ["2", "0"]


@pytest.mark.long
def test_a_host_that_has_lost_its_gpus_is_named(commands, stand_in):
    both = join(commands, stand_in | {"STUB_GPUS": "01"}, stand_in | {"STUB_GPUS": ""})
    assert_exit(both, 1)
    assert all("process 1 on localhost finds no GPU" in process.output for process in both)


def test_gpus_are_shared_evenly_or_not_at_all():
    from k3train.runtime.gpus import share

    assert [list(share(8, list(range(8, 16)), x)) for x in range(8, 16)] == [[x] for x in range(8)]
    for processes in (3, 16):
        with pytest.raises(ValueError, match=f"{processes} processes cannot share this host's 8 GPUs"):
            share(8, list(range(processes)), 0)


def test_the_pinned_pool_holds_what_is_offloaded(monkeypatch):
    from k3train.runtime.gpus import size_host_pool
    from k3train.trainer.devices import most_offloaded

    name, kinds = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", ("optimizer", "activations")

    def limit(*offloaded, given=None):
        monkeypatch.setattr(os, "environ", {name: given} if given else {})
        config = load_config("k3", {f"compute.offload_{x}": x in offloaded for x in kinds})
        size_host_pool(most_offloaded(config, 256))
        return int(os.environ.get(name, 0)) * GIB

    assert limit() == 0 and limit("optimizer", given="7") == 7 * GIB
    # Nearly all of K3's weights have one float32 moment.
    assert limit("optimizer") == pytest.approx(2 * 2.78e12 * 4 / 256, rel=0.03)
    # At least two sub-layers' inputs in each layer, for a device's tokens.
    assert limit("activations") > 2 * 93 * (4096 * 8192 / 256) * 7168 * 2 > 64 * GIB


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a machine with no GPU")
@pytest.mark.parametrize("platforms, expects", [("", True), ("cuda,cpu", False)])
def test_a_run_that_expects_an_accelerator_stops_without_one(corpus, commands, tmp_path, platforms, expects):
    config, workdir = toy_file(tmp_path / "toy.yaml", corpus), tmp_path / "run"
    words = ["-m", "k3train", "train", "--config", config, "--workdir", workdir]
    words += ["--config.cluster.accelerator=True"] * expects
    process = commands.start(sys.executable, *words, env={"JAX_PLATFORMS": platforms})
    assert_exit([process], 2)
    assert "expects a GPU or a TPU" in process.output and not workdir.exists()


@pytest.mark.long
def test_a_login_node_can_check_such_a_run_and_cpus_can_rehearse_it(corpus, commands, tmp_path):
    config = toy_file(tmp_path / "toy.yaml", corpus, cluster={"accelerator": True}, train={"steps": 1})
    assert_exit([commands.start("train", "--config", config, "--check", env={"JAX_PLATFORMS": ""})], 0)
    assert_exit(commands.train(config, tmp_path / "run"), 0)
    assert rows(tmp_path / "run", "events.jsonl")[0]["detail"].endswith("on one CPU device.")


@pytest.mark.parametrize(
    "count, keys, seconds",
    [
        (2, {}, (15, 301)),
        (2048, {}, (165, 1324)),
        (2048, {"heartbeat_timeout": 9, "start_timeout": 8}, (9, 8)),
    ],
)
def test_timeouts_grow_with_the_processes_and_can_be_set(monkeypatch, count, keys, seconds):
    from k3train.runtime.processes import joined

    def initialize(*args, heartbeat_timeout_seconds, initialization_timeout=300, **others):
        raise LookupError(heartbeat_timeout_seconds, initialization_timeout)

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    config = load_config("smoke", {f"cluster.{key}": value for key, value in keys.items()})
    with (
        pytest.raises(LookupError) as raised,
        joined("127.0.0.1:1", count, 0, detect=False, cluster=config.cluster),
    ):
        pass
    assert raised.value.args == seconds


def test_a_passing_fault_of_one_process_is_restartable_for_both(corpus, commands, tmp_path):
    words = ["train", "--config", toy_file(tmp_path / "toy.yaml", corpus), "--workdir", tmp_path / "run"]
    words += commands.group(2)
    both = [
        commands.start(*words, "--process-id=0"),
        commands.start(sys.executable, "-c", STORAGE_FAILS_IN_ONE_PROCESS, *words, "--process-id=1"),
    ]
    assert_exit(both, 75)
    assert all("process 1: the bucket cannot be reached" in process.output for process in both)


def test_damage_counts_only_if_no_host_failed_otherwise(monkeypatch):
    from k3train import storage
    from k3train.errors import Damaged
    from k3train.runtime import hosts

    def fail(error):
        with hosts.sync_errors():
            raise error

    for other in (storage.Unavailable, storage.Refused):
        sent = []
        monkeypatch.setattr(hosts, "gather", lambda value, sent=sent: sent.append(value) or sent)
        with pytest.raises(Damaged):
            fail(Damaged("half a file"))
        with pytest.raises(other, match="process 1: no answer"):
            fail(other("no answer"))


def test_the_scheduler_is_off_in_a_gpu_step_that_has_a_ragged_exchange(monkeypatch):
    from k3train.core.flags import quick_cpu_options, step_options

    flag = "xla_gpu_enable_latency_hiding_scheduler"
    assert step_options("gpu", 8)[flag] is False and step_options("gpu", 8, ragged=False)[flag] is True
    monkeypatch.setenv("XLA_FLAGS", f"--{flag}=true")
    assert flag not in step_options("gpu", 8)
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=true")
    assert quick_cpu_options() == {}


def test_a_first_collective_that_hangs_ends_the_process(commands):
    script = (
        "import sys, time; from k3train.cli.main import main; from k3train.runtime import hosts\n"
        "hosts.gather = lambda value: time.sleep(600); sys.exit(main(sys.argv[1:]))"
    )
    words = [
        "train",
        "--config=smoke",
        "--config.cluster.start_timeout=3",
        *commands.group(1),
        "--process-id=0",
    ]
    process = commands.start(sys.executable, "-c", script, *words)
    assert process.wait() == 1 and "did not answer each other" in process.output
