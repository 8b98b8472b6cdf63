"""Keeps a traced step beside JAX's compile cache, so that the same command need not trace it again.

JAX's own key is the traced program. This one must stand for all that could change a trace, so nothing is
kept for a user's script or notebook, which may have changed anything.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import pathlib
import pickle
import re
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh

import k3train
from k3train import storage
from k3train.errors import K3Error
from k3train.runtime.pieces import Piece, Plan, described

_PACKAGE = pathlib.Path(k3train.__file__).parent
_TRACED_BY = ("jax", "jaxlib", "flax", "optax", "numpy")
_PYTHON_FILE = re.compile(r"(?:--[^=]*=)?(.*?\.py)(:.*)?", re.DOTALL)


def _is_our_command() -> bool:
    main = pathlib.Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return main in (_PACKAGE / "__main__.py", pathlib.Path(sysconfig.get_path("scripts"), "k3train"))


def _key(facts: Any) -> str:
    """Of `facts`, JAX's settings, and the code: ours, a config file's, and all else that is not installed."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    imported = (inspect.getattr_static(module, "__file__", None) for module in list(sys.modules.values()))
    others = [x for x in imported if isinstance(x, str) and not x.startswith(installed)]
    named = [found for word in sys.argv[1:] if (found := _PYTHON_FILE.fullmatch(word))]
    settings = sorted(jax.config.values.items()), [found[2] for found in named]
    versions = sys.version, *map(importlib.metadata.version, _TRACED_BY)
    digest = hashlib.sha256(repr((facts, settings, versions)).encode())
    files = {*_PACKAGE.rglob("*.py"), *map(pathlib.Path, (*others, *(found[1] for found in named)))}
    for file in sorted(filter(pathlib.Path.is_file, files)):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def _stored(piece: Any, program: jax.export.Exported) -> Any:
    """Without its function and its devices, which cannot be pickled."""
    inputs, outputs = ([(x.update(sharding=None), x.sharding.spec) for x in each] for each in piece[1:3])
    return piece._replace(function=program.serialize(), inputs=inputs, outputs=outputs)


def _restored(piece: Any, mesh: Mesh) -> Piece:
    inputs, outputs = ([described(x, mesh, spec) for x, spec in each] for each in piece[1:3])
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
    folder, enabled = (
        jax.config.values[x] for x in ("jax_compilation_cache_dir", "jax_enable_compilation_cache")
    )
    if not (facts and folder and enabled and _is_our_command()):
        yield trace()
        return
    path = epath.Path(folder) / f"k3train-step-{_key((facts, mesh.shape_tuple, jax.default_backend()))}"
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
    with contextlib.suppress(OSError, K3Error):
        storage.write_atomically(path, zlib.compress(pickle.dumps(plan._replace(pieces=stored)), 1))
