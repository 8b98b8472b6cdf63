"""Serve a model with OpenAI's API.

/health gives 200 once it is ready. SIGTERM or Ctrl-C finishes the requests that have come, and exits 0.
"""

import argparse
import importlib.util
import math
import os
import re
from typing import TYPE_CHECKING

from k3train.cli import arguments
from k3train.console import log
from k3train.errors import InputError

if TYPE_CHECKING:
    from k3train.inference.sizes import EngineConfig
    from k3train.serve.jobs import Served

EXAMPLE = "k3train serve runs/chat --port 8000"
KEY_VARIABLE = "K3TRAIN_API_KEY"
_BUDGET_KEYS = ("longest", "rows", "queue", "tokens", "prefill")


def _budget(text: str) -> dict[str, int]:
    found: dict[str, int] = {}
    for part in text.split(","):
        name, _, value = (word.strip() for word in part.partition("="))
        if name not in _BUDGET_KEYS or name in found:
            raise argparse.ArgumentTypeError(
                f"{part!r} is not KEY=N, with a new key of {', '.join(_BUDGET_KEYS)}"
            )
        found[name] = 0 if (name, value) == ("queue", "0") else arguments.positive(value)
    if "rows" not in found:
        raise argparse.ArgumentTypeError(f"{text!r} needs rows=N")
    return found


def _lengths(text: str) -> list[int]:
    return [arguments.positive(word.strip()) for word in text.split(",")]


def _gib(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?|\.[0-9]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of GiB")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_address(parser, 8000)
    add, positive = parser.add_argument, arguments.positive
    add(
        "--api-key", metavar="K", help=f"that clients must give; other users cannot see it in ${KEY_VARIABLE}"
    )
    add("--name", help="the model's, in requests (default: the last part of SRC)")
    add(
        "--context",
        type=positive,
        default=8192,
        metavar="N",
        help="tokens of a prompt and reply (default: 8192)",
    )
    add("--no-thinking", action="store_true", help="answer at once, unless a request has a reasoning_effort")
    add("--draft", type=positive, metavar="K", help="guesses by the MTP layer for each pass")
    add("--max-body", type=positive, default=16, metavar="MIB", help="of a request (default: 16)")
    add(
        "--drain-timeout", type=positive, default=600, metavar="SECONDS", help="after a signal (default: 600)"
    )
    add = parser.add_argument_group("budgets and the cache (docs/serving.md has the defaults)").add_argument
    text = f"one class of requests, by {', '.join(_BUDGET_KEYS)}, such as longest=1024,rows=16; repeat it"
    add("--class", dest="classes", type=_budget, action="append", metavar="KEY=N,...", help=text)
    add("--chunks", type=_lengths, metavar="N,...", help="the lengths that prefill is compiled for")
    add("--cache-gib", type=_gib, metavar="G", help="on each device, for prefixes; 0 turns the cache off")
    add("--host-cache-gib", type=_gib, metavar="G", help="on the host, for what each device evicts")
    add("--hash-block", type=positive, metavar="N", help="tokens")
    arguments.add_processes(parser)


def _check(args: argparse.Namespace) -> None:
    arguments.check_processes(args)
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn", "pydantic", "prometheus_client"))):
        raise InputError("serve needs the serve extra: pip install 'k3train[serve]'")
    args.api_key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if args.api_key is not None and not re.fullmatch("[!-~]+", args.api_key):
        raise InputError(f"--api-key, ${KEY_VARIABLE}: must be one or more visible ASCII characters")
    if not 2 <= args.context < 2**24:
        raise InputError("--context: must be from 2 to 2**24 - 1")
    if args.cache_gib == 0 and (args.host_cache_gib or args.hash_block):
        raise InputError("--host-cache-gib, --hash-block: have no effect with --cache-gib 0")
    if args.classes:
        limits = sorted(each.get("longest", math.inf) for each in args.classes)
        if len(set(limits)) < len(limits) or limits[-1] < args.context:
            raise InputError(
                "--class: each needs its own `longest`, and one must have none, for all the rest"
            )


def _served(args: argparse.Namespace) -> "Served":
    from k3train.checkpoint.source import open_source
    from k3train.inference.draft import check_draft
    from k3train.serve.jobs import Served

    source, tokenizer = open_source(args.src), arguments.read_tokenizer(args)
    if args.draft:
        check_draft(source.model_config(), args.draft)
    names = [args.name] if args.name else [os.path.basename(os.path.abspath(args.src)), args.src]
    stop_ids = frozenset({tokenizer.eos_id, *source.end_ids()})
    return Served(
        names, tokenizer, args.context, stop_ids, source.model_config().vision, not args.no_thinking
    )


def _sizes(args: argparse.Namespace, vocab_size: int) -> tuple["EngineConfig", list[int]]:
    """With how many choices of each class may wait."""
    import jax

    from k3train.inference.sizes import Budget, EngineConfig

    on_cpu, devices = jax.default_backend() == "cpu", jax.device_count()
    chunks = sorted(args.chunks or ([16, 64, 256] if on_cpu else [128, 512, 2048]))
    given = args.classes or [{"longest": 1024, "rows": 16 * devices}, {"rows": 4 * devices}]
    budgets, queues = list[Budget](), list[int]()
    for each in sorted(given, key=lambda each: each.get("longest", math.inf)):
        longest = each.get("longest", math.inf)
        tokens = each.get("tokens", each["rows"] * min(args.context, 2 * longest))
        is_last, is_first = longest >= args.context, not budgets
        prefill = each.get("prefill", 2 * chunks[-1] if is_first else chunks[len(chunks) // 2])
        budgets.append(Budget(each["rows"], math.inf if is_last else longest, int(tokens), prefill))
        queues.append(each.get("queue", 8 * each["rows"]))
        if is_last:
            break
    device_gib = (0.25 if on_cpu else 4) if args.cache_gib is None else args.cache_gib
    host_gib = device_gib if args.host_cache_gib is None else args.host_cache_gib
    cfg = EngineConfig(
        budgets,
        args.context,
        chunks,
        prefill_rows=1,
        decode_rows=[4**n for n in range(8)],
        block=args.hash_block and min(args.hash_block, args.context),
        cache_bytes=math.ceil(device_gib * 2**30),
        host_bytes=int(host_gib * 2**30),
        vocab_size=vocab_size,
        draft_tokens=args.draft,
    )
    return cfg, queues


def run(args: argparse.Namespace) -> None:
    _check(args)

    import jax

    from k3train.runtime import hosts
    from k3train.serve.app import Api
    from k3train.serve.listening import address_of, is_loopback, listen
    from k3train.serve.server import Http, serve

    if not (args.cpu_devices or args.coordinator or args.distributed):
        # Every pass is waited for, so handing its small programs to another thread would only cost time.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    served, http = _served(args), None
    with arguments.processes(args) as leader:
        with hosts.sync_errors():
            if leader:
                listener = listen(args.host, args.port)
                if not (args.api_key or is_loopback(listener)):
                    log.warning(
                        f"Anyone who can reach {address_of(listener)} can use the model. See --api-key."
                    )
                http = Http(Api(args.api_key, args.max_body * 2**20), listener, args.drain_timeout)
        cfg, queues = _sizes(args, served.tokenizer.vocab_size)
        hosts.require_equal({"engine": repr(cfg)})
        serve(http, served, cfg, queues, lambda: arguments.read_weights(args))
