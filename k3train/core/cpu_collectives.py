"""Two compiler passes that keep the collectives of CPU devices apart.

XLA's CPU runtime starts a collective while an earlier loop, on which it does not depend, still runs its own.
The two can then be taken for each other, which hangs, aborts, or gives a wrong result in silence.
"""

import functools
from typing import Any

import jax
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from jax.extend import xla

_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
# As much of `HloModuleProto` as is needed: each field's number and type. Protobuf keeps the other fields.
_MESSAGES = {
    "Module": {"computations": (3, "repeated Computation"), "schedule": (7, "Schedule")},
    "Computation": {"instructions": (2, "repeated Instruction"), "id": (5, "int64")},
    "Instruction": {
        "opcode": (2, "string"),
        "channel_id": (26, "int64"),
        "id": (35, "int64"),
        "operands": (36, "repeated int64"),
        "predecessors": (37, "repeated int64"),
        "calls": (38, "repeated int64"),
    },
    "Schedule": {"sequences": (1, "repeated Entry")},
    "Entry": {"computation": (1, "int64"), "sequence": (2, "Sequence")},
    "Sequence": {"ids": (1, "repeated int64")},
}
# An instruction's id may have its computation's in the high half.
_LOCAL = 2**32


@functools.cache
def _module_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto")
    for message, fields in _MESSAGES.items():
        own = file.message_type.add(name=message)
        for name, (number, spelling) in fields.items():
            label, _, kind = spelling.rpartition(" ")
            typed: Any = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            own.field.add(name=name, number=number, label=f"LABEL_{label.upper() or 'OPTIONAL'}", **typed)
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Module"))


def number_channels(serialized: bytes) -> bytes | None:
    """Devices of one process find each other by channel, and JAX gives every collective channel 1."""
    module = _module_class().FromString(serialized)
    named = [x for computation in module.computations for x in computation.instructions if x.channel_id]
    collectives = [x for x in named if x.opcode in _COLLECTIVES]
    for channel, instruction in enumerate(collectives, 1 + max((x.channel_id for x in named), default=0)):
        instruction.channel_id = channel
    return module.SerializeToString() if len(collectives) > 1 else None


def delay_loops(serialized: bytes) -> bytes | None:
    """Processes match collectives by their order alone. So a loop that has some follows all that it can."""
    module, talking, changed = _module_class().FromString(serialized), set[int](), False
    sequences = {entry.computation: entry.sequence.ids for entry in module.schedule.sequences}
    for computation in module.computations:  # Each comes after those that it calls.
        own = {x.id % _LOCAL: x for x in computation.instructions}
        loops = {at for at, x in own.items() if talking.intersection(x.calls)}
        if loops or any(x.opcode in _COLLECTIVES for x in own.values()):
            talking.add(computation.id)
        if loops:
            after: dict[int, int] = {}  # How many loops each waits for.
            for at, x in own.items():
                inputs = (each % _LOCAL for each in (*x.operands, *x.predecessors))
                after[at] = max((after[each] + (each in loops) for each in inputs), default=0)
            ids, changed = sequences[computation.id], True
            ids[:] = sorted(ids, key=lambda each: (after[each % _LOCAL], each % _LOCAL in loops))
    return module.SerializeToString() if changed else None


@functools.cache
def keep_apart() -> None:
    """For every program that this process compiles for CPUs from now on. The compile cache's key omits it."""
    register = functools.partial(xla.register_hlo_module_transformation, platforms="cpu")
    register(number_channels, name="k3train_channels")
    if jax.process_count() > 1:
        register(delay_loops, name="k3train_loops", stage=xla.PipelineStage.POST_SCHEDULER)
