import pytest

from k3train.ops import auto, trials
from k3train.ops.backends import backend


@pytest.fixture
def use_kernel(monkeypatch, tmp_path):
    """Makes a function the CPU's fast backend, in a process that remembers no earlier choice."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(auto.FAST, "cpu", "pallas_interpret")
    return lambda kernel: monkeypatch.setattr(
        trials, "backend", lambda op, impl: backend(op, impl) if impl == "xla" else kernel
    )
