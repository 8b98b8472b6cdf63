"""Flags that several commands share."""

import argparse
import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from k3train.console import log
from k3train.errors import InputError

if TYPE_CHECKING:
    from k3train.config.schema import Config
    from k3train.execution.model import Model
    from k3train.tokenizers.base import Tokenizer

_AXES = ("replica", "stage", "data", "expert", "context")

TOKENIZERS = "bytes, a tokenizer.json, a tiktoken.model or a hub name"


def add_config(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--config",
        required=default is None,
        default=default,
        metavar="C",
        help="a preset's name, a Python file with get_config() (file.py:arg passes it a string) or a YAML "
        "file; override any key with --config.train.steps=20",
    )


def read_config(args: argparse.Namespace) -> "Config":
    from k3train.config.files import load_config

    return load_config(args.config, args.overrides)


def add_stage(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stage", type=positive, metavar="N", help="of a curriculum, counted from 1 (default: the first)"
    )


def stage_index(args: argparse.Namespace, config: "Config") -> int:
    """Counted from 0."""
    if (number := args.stage or 1) > (count := len(config.spans)):
        raise InputError(f"--stage: must be at most {count}, the number of stages in this config")
    if count > 1 and not args.stage:
        log.info(f"This is the first of {count} stages; --stage N takes another.")
    return number - 1


def read_stage(args: argparse.Namespace) -> "Config":
    """The config as it is during one stage."""
    config = read_config(args)
    return config.stage(stage_index(args, config))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def shard(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+)/(\d+)", text)) or int(found[1]) >= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N - 1, such as 0/8")
    return int(found[1]), int(found[2])


def add_devices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cpu-devices",
        type=positive,
        metavar="N",
        help="give this process N CPU devices, to rehearse a mesh",
    )


def _mesh_sizes(text: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for part in text.split(","):
        axis, equals, size = (word.strip() for word in part.partition("="))
        if axis not in _AXES or not equals:
            raise argparse.ArgumentTypeError(f"{part!r} is not AXIS=N, with an axis from {', '.join(_AXES)}")
        if axis in sizes:
            raise argparse.ArgumentTypeError(f"{axis} is given twice")
        sizes[axis] = positive(size)
    return sizes


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-code", action="store_true", help="import, and so run, the code that a checkpoint names"
    )


def add_model(parser: argparse.ArgumentParser, is_optional: bool = False) -> None:
    """For a command that runs stored weights."""
    text = "a workdir, one of its steps, or a Hugging Face directory"
    parser.add_argument("src", nargs="?" if is_optional else None, metavar="SRC", help=text)
    add = parser.add_argument
    add(
        "--mesh",
        type=_mesh_sizes,
        default={},
        metavar="AXIS=N,...",
        help=f"sizes of {', '.join(_AXES)}, such as expert=2,context=2; data takes the remaining devices",
    )
    add(
        "--dtype",
        choices=("auto", "float32", "bfloat16"),
        default="auto",
        help="of activations and matmuls (default: float32 on CPU, else bfloat16)",
    )
    add("--tokenizer", metavar="T", help=f"if SRC holds none: {TOKENIZERS}")
    add_trust(parser)
    add_devices(parser)


def read_tokenizer(args: argparse.Namespace) -> "Tokenizer":
    from k3train.checkpoint.source import open_source
    from k3train.tokenizers.load import load_tokenizer

    source = open_source(args.src)
    own, given = source.tokenizer(), None if args.tokenizer is None else load_tokenizer(args.tokenizer)
    if own and given and not (own.reads(given.identity) or given.reads(own.identity)):
        raise InputError(
            f"--tokenizer: {args.src} holds its own, {own.identity}, which is not {args.tokenizer}. Leave "
            "the flag out."
        )
    if (tokenizer := own or given) is None:
        raise InputError(f"{args.src} holds no tokenizer. Name the one that it goes with: --tokenizer T.")
    if (known := source.model_config().vocab_size) < tokenizer.vocab_size:
        raise InputError(
            f"The tokenizer {args.tokenizer or f'in {args.src}'} has {tokenizer.vocab_size} ids, but the "
            f"model has only {known}. Use the one that it was trained with."
        )
    return tokenizer


def read_weights(args: argparse.Namespace) -> "Model":
    """The model, sharded over all the devices."""
    import jax

    from k3train.checkpoint.load import load
    from k3train.config.execution import ComputeConfig, MeshConfig
    from k3train.core.mesh import build_mesh
    from k3train.model.setup import Setup
    from k3train.runtime.devices import configure_runtime

    configure_runtime(args.cpu_devices)
    dtype = Setup(ComputeConfig(dtype=args.dtype), platform=jax.default_backend()).dtype
    return load(args.src, dtype=dtype, mesh=build_mesh(MeshConfig(**args.mesh)), trust_code=args.trust_code)


def add_processes(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("many processes (with none of these, no socket is opened)").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--num-processes", type=positive, metavar="N")
    add("--process-id", type=int, metavar="I", help="from 0 to N - 1")
    add("--distributed", action="store_true", help="take those three from Slurm, TPU or Kubernetes")


def check_processes(args: argparse.Namespace) -> None:
    given = [value is not None for value in (args.coordinator, args.num_processes, args.process_id)]
    if not any(given):
        return
    if args.distributed or not all(given):
        raise InputError(
            "give either --distributed, or all of --coordinator, --num-processes and --process-id"
        )
    host, _, port = args.coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"--coordinator: {args.coordinator!r} is not HOST:PORT, such as 10.0.0.1:7711")
    if not 0 <= args.process_id < args.num_processes:
        raise InputError(f"--process-id: must be from 0 to {args.num_processes - 1}, got {args.process_id}")


@contextlib.contextmanager
def processes(args: argparse.Namespace) -> Iterator[bool]:
    """Starts the devices and joins any other processes. It gives whether this one prints."""
    from k3train.runtime import hosts
    from k3train.runtime.devices import configure_runtime
    from k3train.runtime.processes import joined

    configure_runtime(args.cpu_devices)
    with joined(args.coordinator, args.num_processes, args.process_id, detect=args.distributed):
        yield hosts.is_leader()


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port")
    return int(text)


def add_address(parser: argparse.ArgumentParser, port: int) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", metavar="H", help="to listen on (default: this machine alone)")
    add("--port", type=_port, default=port, metavar="P", help=f"0 takes any free one (default: {port})")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object on standard output")


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, allow_nan=False))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A command's result, on standard output."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table)
