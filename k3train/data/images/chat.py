"""The images of a conversation: OpenAI's `image_url` parts, whose files are in the URLs themselves."""

import base64
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from k3train.chat.markup import Malformed, Span
from k3train.config.vision import VisionConfig
from k3train.data.batch import Picture, Placed
from k3train.data.images.prompts import with_images
from k3train.tokenizers.base import Tokenizer

# The responses of a group are shown the same images, one after another.
_KEPT = 16


def has_images(message: dict[str, Any]) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(isinstance(x, dict) and x.get("image_url") for x in content)


@dataclasses.dataclass(frozen=True)
class ChatImages:
    """Images are scaled as for training on rows of `seq_len`. A bad one is `Malformed`."""

    tokenizer: Tokenizer
    vision: VisionConfig
    seq_len: int

    def spanned(self, message: dict[str, Any]) -> dict[str, Any]:
        """With a `Span` for each image."""
        if not has_images(message):
            return message
        given = [part.get("image_url") if isinstance(part, dict) else None for part in message["content"]]
        urls = [x.get("url", x) if isinstance(x, dict) else x for x in given]
        parts = [self.span(url) if url else x for url, x in zip(urls, message["content"], strict=True)]
        return message | {"content": parts}

    def span(self, url: Any) -> Span:
        head, _, _ = str(url)[:200].partition(",")
        if not isinstance(url, str) or not head.startswith("data:") or not head.endswith(";base64"):
            raise Malformed("an image must be data:image/png;base64,... or the like. No URL is fetched")
        return _decoded(self, url)

    def picture(self, image: Placed) -> Picture:
        return self.span(image.url).content[1]._replace(start=image.start)

    def located(self, ids: np.ndarray, messages: Sequence[dict[str, Any]]) -> list[tuple[str, Picture]]:
        """Each image's URL and patches, in the `ids` that the spanned messages were rendered to."""
        places, found = np.flatnonzero(ids == self.vision.media_placeholder_token_id), []
        for parts in (x["content"] for x in messages if isinstance(x["content"], list)):
            for url, picture in (part.content for part in parts if isinstance(part, Span)):
                found.append((url, picture._replace(start=int(places[0]))))
                places = places[picture.tokens :]
        return found

    def placed(self, ids: np.ndarray, messages: Sequence[dict[str, Any]]) -> list[Placed]:
        """The same, without the patches."""
        return [Placed(picture.start, url) for url, picture in self.located(ids, messages)]


@functools.lru_cache(_KEPT)
def _decoded(images: ChatImages, url: str) -> Span:
    tokenizer, vision, seq_len = images.tokenizer, images.vision, images.seq_len
    if vision.media_placeholder_token_id != tokenizer.specials.get("<|media_pad|>"):
        raise Malformed("the model's placeholder for images is not its tokenizer's")
    try:
        if not (file := base64.b64decode("".join(url.partition(",")[2].split()), validate=True)):
            raise Malformed("an image is empty")
        [ids], found = with_images([""], {"images": [file]}, tokenizer, vision, seq_len)
    except ValueError as error:
        raise Malformed(str(error).removesuffix(".")) from None
    grid, pixels = tuple(found["grid_thws"][0].tolist()), found["pixel_values"]
    return Span(tuple(ids), (url, Picture(0, grid, pixels.reshape(*grid, *pixels.shape[1:]))))
