"""Schedules that are short enough to time by hand."""

import pytest

from k3train.checks.hlo import collectives
from k3train.checks.timeline import time_step

RATES = dict.fromkeys(("matmul", "grouped", "tf32"), 2e9) | {
    "memory": 1e12,
    "near": 2e6,
    "far": 1e6,
    "host": 1e6,
}
INPUT = "%x = bf16[1000,1000]{1,0} parameter(0)"
# One second of arithmetic; and 2 MB to one other device, in two seconds across hosts.
PRODUCT = "%y = bf16[1000,1000]{1,0} dot(%x, %x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
START = "%s = (bf16[1000,1000], bf16[2000,1000]) all-gather-start(%x), replica_groups={{0,8},{1,9}}"
DONE = "%d = bf16[2000,1000]{1,0} all-gather-done(%s)"


def program(*lines, name="ENTRY %main"):
    return "\n".join(
        [f"{name} (x: bf16[1000,1000]) -> bf16[] {{", *(f"  {x}" for x in (INPUT, *lines)), "}\n"]
    )


def seconds(text):
    return pytest.approx(time_step(text, RATES, 8).seconds.positive(), abs=1e-3)


def test_only_what_stands_between_a_start_and_its_end_hides_a_transfer():
    assert seconds(program(START, DONE, PRODUCT)) == {"far": 2, "matmul": 1}
    assert seconds(program(START, PRODUCT, DONE)) == {"far": 1, "matmul": 1}
    waits = START + ', backend_config={"is_sync":true}'
    assert seconds(program(waits, PRODUCT, DONE)) == {"far": 2, "matmul": 1}


def test_collectives_queue():
    second = [line.replace("%s", "%t").replace("%d", "%e") for line in (START, DONE)]
    assert seconds(program(START, second[0], PRODUCT, DONE, second[1])) == {"far": 3, "matmul": 1}


def test_a_loop_counts_its_trips_and_a_kernel_what_it_declares():
    kernel = '%k = bf16[1] custom-call(%x), frontend_attributes={flops="grouped:4000000000"}'
    loop = '%w = bf16[1] while(%x), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"3"}}'
    assert seconds(program(kernel, name="%body") + program(loop)) == {"grouped": 6}


@pytest.mark.parametrize(("part", "moved"), [("slice", 0.2e6 + 0.4e6), ("reverse", 2e6 + 0.4e6)])
def test_a_fusion_reads_only_what_it_slices_out_even_through_a_cast(part, moved):
    inner = "%c = f32[1000,1000] convert(%x)", f"%y = f32[100,1000] {part}(%c)"
    text = program(*inner, name="%inner") + program("%f = f32[100,1000] fusion(%x), calls=%inner")
    assert time_step(text, RATES, 8).amounts["all_memory"] == pytest.approx(moved)


def test_a_library_call_within_a_fusion_is_counted():
    call = '%y = bf16[1000,1000] custom-call(%x, %x), custom_call_target="__cublas$lt$matmul", '
    call += 'backend_config={"lhs_contracting_dimensions":["1"]}'
    fusion = "%f = bf16[1000,1000] fusion(%x), kind=kCustom, calls=%sliced"
    assert seconds(program(call, name="%sliced") + program(fusion)) == {"matmul": 1}


@pytest.mark.parametrize(
    ("groups", "first"),
    [
        ("replica_groups={{0,1},{2,3}}", [[0, 1]]),
        ("replica_groups=[8,2]<=[2,8]T(1,0)", [[0, 8]]),
        ("replica_groups=mesh['a'=2,'b'=8] {'b':(1)2}", [[0, 4]]),
        ("source_target_pairs={{0,1},{7,8}}", [[0, 1], [7, 8]]),
    ],
)
def test_each_way_to_write_groups(groups, first):
    (found,) = collectives(program(f"%s = f8e4m3fn[4]{{0}} all-to-all(%x), {groups}"))
    assert found.groups().tolist() == first and found.bytes == 4


def test_a_matmuls_scratch_space_is_not_traffic_and_a_float32_operand_is_counted():
    wide = "%w = f32[1000,1000] parameter(1)"
    call = (
        '%y = (bf16[1000,1000], s8[9000000]) custom-call(%x, %x), custom_call_target="__cublas$lt$matmul", '
    )
    call += 'backend_config={"lhs_contracting_dimensions":["1"]}'
    kernel = '%k = bf16[0] custom-call(), frontend_attributes={flops="tf32:7"}'
    narrow, mixed = (
        time_step(program(wide, line, kernel), RATES, 8).amounts
        for line in (call, call.replace("%x)", "%w)"))
    )
    assert (narrow["all_memory"], narrow["wide_operands"], mixed["wide_operands"]) == (6e6, 0, 2e9)
