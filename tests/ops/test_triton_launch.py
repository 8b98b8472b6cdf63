import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from k3train.errors import InputError

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from k3train.ops.triton_call import launch  # noqa: E402

interpreted = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="is about the interpreter")


@triton.jit
def double_some(x, count, y, WIDTH: tl.constexpr):
    for row in range(tl.load(count)):
        places = row * WIDTH + tl.arange(0, WIDTH)
        tl.store(y + places, 2 * tl.load(x + places))


def double(x, rows, kernel=double_some, **options):
    return launch(kernel, x, jnp.int32(rows), out_shape=x, grid=1, WIDTH=x.shape[1], **options)


X = np.arange(32, dtype=np.float32).reshape(8, 4)


@interpreted
def test_unwritten_rows_are_nan():
    np.testing.assert_array_equal(double(X, 3), np.concatenate([2 * X[:3], np.nan * X[3:]]))


def test_an_aliased_output_starts_as_its_input_which_stays_as_it_was():
    x = jnp.asarray(X)
    np.testing.assert_array_equal(double(x, 3, aliases={0: 0}), np.concatenate([2 * X[:3], X[3:]]))
    np.testing.assert_array_equal(x, X)


@interpreted
def test_several_devices_interpret_at_once():
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices()[:4])
    split = jax.shard_map(lambda x: double(x, 2), mesh=mesh, out_specs=P("data"), check_vma=False)
    np.testing.assert_array_equal(
        jax.jit(split)(jax.device_put(X, jax.NamedSharding(mesh, P("data")))), 2 * X
    )


@interpreted
def test_what_cannot_run_is_refused():
    with pytest.raises(InputError, match="bfloat16"):
        double(jnp.bfloat16(X), 1)
    with pytest.raises(InputError, match="TRITON_INTERPRET=1"):
        double(X, 1, kernel=triton.JITFunction(double_some.fn))
    with pytest.raises(TypeError, match="must be arrays"):
        launch(double_some, X, 1, out_shape=X, grid=1, WIDTH=4)
    for platform, message in (("cuda", "unset it"), ("tpu", "only on NVIDIA")):
        with pytest.raises(InputError, match=message):
            jax.jit(double).trace(X, 1).lower(lowering_platforms=(platform,))
    compiled = jax.jit(lambda x: double(x, 1, kernel=triton.JITFunction(double_some.fn)))
    with pytest.raises(InputError, match="compute_capability"):
        compiled.trace(X).lower(lowering_platforms=("cuda",))


def test_only_the_kernels_need_the_extra():
    code = """if True:
        import sys; sys.modules["triton"] = None
        import jax.numpy as jnp, k3train.ops
        x = jnp.ones((1, 1, 1, 1))
        print("ok")
        k3train.ops.chunk_kda(x, x, x, -x, x[0], impl="triton")
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "ok\n"
    assert "InputError" in result.stderr and "k3train[triton]" in result.stderr


@pytest.mark.long
@pytest.mark.parametrize("case", ["attention", "experts"])
def test_at_k3s_shapes_the_kernels_fit_use_tensor_cores_and_do_not_spill(case):
    script = pathlib.Path(__file__).parents[2] / "scripts" / "compile_kernels.py"
    result = subprocess.run([sys.executable, script, case], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "wgmma" in result.stdout
