"""The words in which a run tells the user where it stands."""

from typing import Any

from k3train.config.schema import Config


def axes_text(mesh: Any) -> str:
    return " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items() if size > 1)


def devices_text(mesh: Any) -> str:
    first, processes = mesh.devices.flat[0], len({device.process_index for device in mesh.devices.flat})
    name = "CPU device" if first.platform == "cpu" else first.platform.upper()
    kind = "" if first.platform == "cpu" else f" ({first.device_kind})"
    if mesh.size == 1:
        return f"one {name}{kind}"
    spread = f" in {processes:,} processes" if processes > 1 else ""
    return f"{mesh.size:,} {name}s{kind}{spread}, as the mesh {axes_text(mesh)}"


def stage_text(config: Config, index: int) -> str:
    span, train = config.spans[index], config.stage(index).train
    return (
        f"Stage {index + 1} of {len(config.spans)}: steps {span.first:,} to {span.last:,}, each "
        f"{train.batch_size:,} x {train.seq_len:,} tokens."
    )
