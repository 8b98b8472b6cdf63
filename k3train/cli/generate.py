"""Continue a prompt, or chat, with the hybrid cache.

One prompt's text is printed as it is made. A sample ends at the tokenizer's separator, a --stop token or
--max-tokens; a chat reply also at <|end_of_msg|>.
"""

import argparse
import functools
from typing import TYPE_CHECKING

from k3train.cli import arguments, chat
from k3train.cli.chat import show
from k3train.errors import InputError

if TYPE_CHECKING:
    from k3train.tokenizers.base import Tokenizer

EXAMPLE = "k3train generate runs/tiny --prompt 'def main(' --max-tokens 200 --temperature 0.7"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    add = parser.add_argument
    add("--prompt", action="append", default=[], metavar="TEXT", help="repeat it for a batch")
    for kind, what in (("image", "a file"), ("video", "an animated GIF, PNG or WebP")):
        text = f"{what}, to go at <{kind}> in each prompt, or else before it; it may be repeated"
        add(f"--{kind}", action="append", default=[], metavar="FILE", help=text)
    add("--max-tokens", type=arguments.positive, metavar="N", help="new ones (default: 128; chat: 1024)")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest token")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample within this much of the probability")
    add("--seed", type=int, default=0, metavar="N")
    add("--stop", action="append", default=[], metavar="TOKEN", help="a special token, or one token's text")
    add("--draft", type=arguments.positive, metavar="K", help="guesses by the MTP layer for each pass")
    arguments.add_json(parser)
    chat.add_arguments(parser)
    arguments.add_processes(parser)


def _stop_ids(tokenizer: "Tokenizer", text: str) -> set[int]:
    """Some tokenizers have one token for a text within a word, and another for it as a word."""
    if text in tokenizer.specials:
        return {tokenizer.specials[text]}
    ids, wanted = tokenizer.encode(text).tolist(), text.encode()
    found = {i for i, piece in enumerate(tokenizer.pieces()) if piece and piece == wanted}
    if len(ids) == 1 and ids != [tokenizer.unknown_id]:
        found.add(ids[0])
    if not found and tokenizer.unknown_id in ids:
        raise InputError(f"--stop: the tokenizer has no token for {text!r}.")
    if not found:
        raise InputError(
            f"--stop: {text!r} is {len(ids)} tokens, and must be one. In a shell, a newline is $'\\n'"
        )
    return found


def _with_images(args: argparse.Namespace, tokenizer: "Tokenizer") -> tuple[list[list[int]], dict]:
    from k3train.checkpoint.source import open_source
    from k3train.data.images.prompts import with_images

    if not (vision := open_source(args.src).model_config().vision):
        raise InputError(f"--image, --video: {args.src} has no vision tower.")
    return with_images(args.prompt, {"images": args.image, "videos": args.video}, tokenizer, vision)


def run(args: argparse.Namespace) -> None:
    arguments.check_processes(args)
    chat.check_arguments(args)
    if (args.image or args.video) and args.chat:
        raise InputError(
            "--chat takes no --image or --video. `k3train serve` takes images in a conversation."
        )
    args.max_tokens = args.max_tokens or (1024 if args.chat else 128)

    from k3train.chat.xtml import marks_of
    from k3train.checkpoint.source import open_source
    from k3train.inference.generation import generate, stream
    from k3train.inference.request import SamplingParams
    from k3train.tokenizers.text_stream import TextStream

    how = {name: getattr(args, name) for name in ("max_tokens", "temperature", "top_p", "seed")}
    SamplingParams(**how)  # A bad flag is refused before any weights are read.
    tokenizer = arguments.read_tokenizer(args)
    prompts = [tokenizer.encode(text).tolist() for text in args.prompt]
    if args.image or args.video:
        prompts, images = _with_images(args, tokenizer)
        how |= images
    if not all(prompts):
        raise InputError("--prompt: is empty. The model never learns a document's first token, so give one.")
    how["stop_ids"] = {tokenizer.eos_id}.union(*(_stop_ids(tokenizer, text) for text in args.stop))
    how["stop_ids"] |= open_source(args.src).end_ids()
    how |= {"vocab_size": tokenizer.vocab_size, "draft_tokens": args.draft}
    if args.chat:
        how["stop_ids"].add(marks_of(tokenizer).end)
        opening = chat.read_opening(args, tokenizer)

    with arguments.processes(args) as leader:
        model = arguments.read_weights(args)
        if args.chat:
            return chat.talk(args, tokenizer, opening, functools.partial(stream, model, **how))
        if len(prompts) == 1 and not args.json and leader:
            text = TextStream(tokenizer, after=prompts[0])
            show(args.prompt[0])
            for tokens in stream(model, prompts, **how):
                show("".join(text.add(token) for token in tokens if token is not None))
            return show(text.held() + "\n")
        samples = [
            {"prompt": prompt, "text": tokenizer.decode(ids, after=before), "ids": ids}
            for prompt, before, ids in zip(args.prompt, prompts, generate(model, prompts, **how), strict=True)
        ]
    if leader and args.json:
        arguments.print_json({"samples": samples})
    elif leader:
        show("\n---\n".join(f"{sample['prompt']}{sample['text']}" for sample in samples) + "\n")
