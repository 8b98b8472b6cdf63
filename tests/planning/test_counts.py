import jax
import pytest

from k3train.checks.costs import matmul_flops
from k3train.planning.counts import active_params, flops_per_token, total_params
from k3train.trainer.program import Program
from tests.toys import UNSHARDED, config


def test_the_k3_preset_is_the_release():
    cfg = config("k3").model
    assert total_params(cfg) == 2_779_484_476_000
    assert active_params(cfg) == 104_189_612_640


def test_bench_flops_against_a_count_by_hand():
    kda = 5 * 256 * 256 + 2 * 256 * 64 + 256 * 4
    mla = 256 * 96 + 96 * 4 * 96 + 256 * 96 + 64 * 4 * 128 + 2 * 256 * 256
    moe = 256 * 32 + 2 * 256 * 128 + 4 * 3 * 128 * 128 + 3 * 256 * 256
    weights = 6 * kda + 3 * mla + 3 * 256 * 1024 + 8 * moe + 256 * 4096
    attention, recurrence = 3 * 4 * (96 + 64) * 256, 6 * 4 * 3 * 64 * 64
    assert flops_per_token(config("bench").model, 512) == 6 * (weights + attention + recurrence) == 55_652_352


def one_device(preset, **overrides):
    return Program(config(preset, **UNSHARDED, train__batch_size=1, **overrides), jax.devices()[:1])


def test_the_traced_step_does_about_the_counted_work():
    # As many experts as one rank holds. With all 896 here, a third of their tiles' rows could be padding.
    program = one_device("k3", model__num_experts=56, compute__remat="none", optimizer__name="adamw")
    executed = matmul_flops(program.trace().jaxpr) / 8192
    assert 1 < executed / flops_per_token(program.config.model, 8192) < 1.2


@pytest.mark.long
@pytest.mark.parametrize("doubled", [186, 189])
def test_the_lowered_step_does_not_grow_with_depth(doubled):
    def lines(layers):
        text = one_device("k3", model__num_hidden_layers=layers).lower().as_text()
        # JAX's caches decide how many copies of this helper there are. Its calls still count.
        return sum(x.count("\n") for x in text.split("func.func") if not x.startswith(" private @_where"))

    assert lines(doubled) <= lines(93) * (1 if doubled == 189 else 1.02)


@pytest.mark.long
@pytest.mark.parametrize("preset", ["smoke", "bench"])
def test_temporary_memory_is_linear_in_the_row(preset):
    compiled = [one_device(preset, train__seq_len=length).lower().compile() for length in (2048, 20480)]
    short, long = (each.memory_analysis().temp_size_in_bytes for each in compiled)
    print(f"{preset}: {short:,} and {long:,} bytes, {long / short:.2f} times")
    assert long <= 10 * short
