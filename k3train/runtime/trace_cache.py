"""Keeps a traced step beside JAX's compile cache, so that the same command need not trace it again.

JAX's own key is the traced program. This one must stand for all that could change a trace, so nothing is
kept if any Python of the user's has run: that may have changed anything.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import pathlib
import pickle
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import flax
import jax
import jaxlib
import numpy as np
import optax
from etils import epath
from jax.sharding import Mesh

import k3train
from k3train import storage
from k3train.errors import K3Error
from k3train.runtime.pieces import Piece, Plan, described

_PACKAGE = pathlib.Path(k3train.__file__).parent
_TRACED_BY = (jax, jaxlib, flax, optax, np)


def _only_our_code_has_run() -> bool:
    files = {name: inspect.getattr_static(x, "__file__", None) for name, x in list(sys.modules.items())}
    commands = _PACKAGE / "__main__.py", pathlib.Path(sysconfig.get_path("scripts"), "k3train")
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    strangers = {name for name, x in files.items() if isinstance(x, str) and not x.startswith(installed)}
    return (
        pathlib.Path(files["__main__"] or "") in commands
        and {name.partition(".")[0] for name in strangers} <= {"__main__", "__mp_main__", "k3train"}
        and not any(".py" in word for word in sys.argv[1:])  # A config file leaves no module behind.
    )


def _path(facts: Any) -> epath.Path | None:
    """Named for `facts`, JAX's settings and the code. None if nothing may be kept."""
    settings, files = jax.config.values, sorted(_PACKAGE.rglob("*.py"))
    folder = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    if not (facts and folder and _only_our_code_has_run()):
        return None
    versions = sys.version, [library.__version__ for library in _TRACED_BY]
    with contextlib.suppress(OSError):  # The package is being replaced.
        code = [hashlib.sha256(file.read_bytes()).digest() for file in files]
        if all(
            os.stat(str(x)).st_ctime < k3train._IMPORTED_AT
            for x in (*files, *map(inspect.getfile, _TRACED_BY))
        ):
            key = repr((facts, jax.default_backend(), sorted(settings.items()), versions, code))
            return epath.Path(folder) / f"k3train-step-{hashlib.sha256(key.encode()).hexdigest()}"
    return None


def _stored(piece: Any, program: jax.export.Exported) -> Any:
    """Without its function and its devices, which cannot be pickled."""
    inputs, outputs = (
        [(x.update(sharding=None), x.sharding.spec) for x in each] for each in (piece.inputs, piece.outputs)
    )
    return piece._replace(function=program.serialize(), inputs=inputs, outputs=outputs)


def _restored(piece: Any, mesh: Mesh) -> Piece:
    inputs, outputs = (
        [described(x, mesh, spec) for x, spec in each] for each in (piece.inputs, piece.outputs)
    )
    return piece._replace(
        function=jax.export.deserialize(piece.function).call, inputs=inputs, outputs=outputs
    )


def _read(path: epath.Path, mesh: Mesh) -> Plan | None:
    with contextlib.suppress(OSError, zlib.error):  # It is missing, or damaged.
        plan = pickle.loads(zlib.decompress(path.read_bytes()))
        return plan._replace(pieces=[_restored(piece, mesh) for piece in plan.pieces])
    return None


@contextlib.contextmanager
def remembered(facts: Any, mesh: Mesh, trace: Callable[[], Plan]) -> Iterator[Plan]:
    """Gives what `trace` does, which must follow from the `repr` of `facts`. With None, nothing is kept."""
    if not (path := _path(facts)):
        yield trace()
        return
    if plan := _read(path, mesh):
        yield plan
        return
    plan = trace()
    stored = list(plan.pieces)

    def exporting(at: int, *arrays: Any) -> Any:
        """A piece runs as later commands will have it, so that they find it compiled."""
        piece = plan.pieces[at]
        jitted = jax.jit(piece.function, out_shardings=[x.sharding for x in piece.outputs])
        program = jax.export.export(jitted, platforms=["cpu"])(*piece.inputs)
        stored[at] = _stored(piece, program)
        return program.call(*arrays)

    yield plan._replace(
        pieces=[x._replace(function=functools.partial(exporting, at)) for at, x in enumerate(plan.pieces)]
    )
    if path == _path(facts):  # Tracing imports more code.
        with contextlib.suppress(OSError, K3Error):
            storage.write_atomically(path, zlib.compress(pickle.dumps(plan._replace(pieces=stored)), 1))
