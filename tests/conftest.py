"""Every test process has 16 CPU devices, and shares one compile cache with the commands that it starts."""

import importlib.metadata
import os
import pathlib

import pytest

ROOT = pathlib.Path(__file__).parents[1]

os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".cache" / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.3")
os.environ.setdefault("PJRT_NPROC", "32")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
if not os.path.exists("/dev/nvidiactl") or os.environ.get("JAX_PLATFORMS") == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Tests spend their time compiling, and this more than halves it.
QUICK = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK)

import jax  # noqa: E402
from hypothesis import settings  # noqa: E402

from k3train import storage  # noqa: E402

storage.WAITS = (0, 0)
jax.config.update("jax_num_cpu_devices", 16)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked long")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs():
    """Each holds many memory mappings, and a process may have only so many."""
    yield
    jax.clear_caches()
