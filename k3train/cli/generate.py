"""Continue a prompt, with the hybrid cache.

One prompt's text is printed as it is made. A sample ends at the tokenizer's separator, a --stop token or
--max-tokens.
"""

import argparse
import codecs
import sys
from typing import TYPE_CHECKING

from k3train.cli import arguments
from k3train.errors import InputError

if TYPE_CHECKING:
    from k3train.data.tokenizers import Tokenizer

EXAMPLE = "k3train generate runs/tiny --prompt 'def main(' --max-tokens 200 --temperature 0.7"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    add = parser.add_argument
    add("--prompt", action="append", required=True, metavar="TEXT", help="repeat it for a batch")
    add("--max-tokens", type=arguments.positive, default=128, metavar="N", help="new ones (default: 128)")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest token")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample within this much of the probability")
    add("--seed", type=int, default=0, metavar="N")
    add("--stop", action="append", default=[], metavar="TOKEN", help="a special token, or one token's text")
    arguments.add_json(parser)
    arguments.add_processes(parser)


def _stop_id(tokenizer: "Tokenizer", text: str) -> int:
    ids = [tokenizer.specials[text]] if text in tokenizer.specials else tokenizer.encode(text).tolist()
    if len(ids) != 1:
        raise InputError(
            f"--stop: {text!r} is {len(ids)} tokens, and must be one. In a shell, a newline is $'\\n'"
        )
    return ids[0]


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def run(args: argparse.Namespace) -> None:
    arguments.check_processes(args)

    from k3train.checkpoint.load import open_source
    from k3train.inference.generation import check_sampling, generate, stream
    from k3train.trainer import hosts
    from k3train.trainer.cluster import joined
    from k3train.trainer.runtime import configure_runtime

    how = {name: getattr(args, name) for name in ("max_tokens", "temperature", "top_p", "seed")}
    check_sampling(**how)
    tokenizer = arguments.read_tokenizer(args)
    prompts = [tokenizer.encode(text).tolist() for text in args.prompt]
    if not all(prompts):
        raise InputError("--prompt: is empty. The model never learns a document's first token, so give one.")
    how["stop_ids"] = {tokenizer.eos_id, *(_stop_id(tokenizer, text) for text in args.stop)}
    how["stop_ids"] |= open_source(args.src).end_ids()
    how["vocab_size"] = tokenizer.vocab_size

    configure_runtime(args.cpu_devices)
    with joined(args.coordinator, args.num_processes, args.process_id, detect=args.distributed):
        model, speaking = arguments.read_weights(args), hosts.is_leader()
        if len(prompts) == 1 and not args.json and speaking:
            # A character may take several tokens.
            text = codecs.getincrementaldecoder("utf-8")("replace")
            _show(args.prompt[0])
            for tokens in stream(model, prompts, **how):
                _show(text.decode(tokenizer.spell(token for token in tokens if token is not None)))
            return _show(text.decode(b"", final=True) + "\n")
        samples = [
            {"prompt": prompt, "text": tokenizer.decode(ids), "ids": ids}
            for prompt, ids in zip(args.prompt, generate(model, prompts, **how), strict=True)
        ]
    if speaking and args.json:
        arguments.print_json({"samples": samples})
    elif speaking:
        _show("\n---\n".join(f"{sample['prompt']}{sample['text']}" for sample in samples) + "\n")
