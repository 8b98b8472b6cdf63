"""Conversations whose users and tools show images."""

import json

import numpy as np
import pytest
from PIL import Image

from k3train.agents.tools import Picture, as_content
from k3train.config.files import load_config
from k3train.data.formats.images import as_png
from k3train.data.loader import Loader
from k3train.errors import InputError

PLACEHOLDER = 268


def shown(grey, width=28):
    return as_content([Picture(as_png(Image.new("RGB", (width, 28), (grey,) * 3))), "See."])


def conversation(grey):
    """Each reply is the grey of the image before it."""
    call = {"type": "function", "function": {"name": "f", "arguments": {}}}
    return [
        {"role": "user", "content": shown(grey, 56)},
        {"role": "assistant", "content": chr(grey), "tool_calls": [call]},
        {"role": "tool", "name": "f", "content": shown(grey + 1)},
        {"role": "assistant", "content": chr(grey + 1)},
    ]


def batch(tmp_path, conversations, seq_len, preset="vision"):
    lines = (json.dumps({"messages": x, "thinking": False}) for x in conversations)
    (path := tmp_path / "chats.jsonl").write_text("\n".join(lines))
    keys = {"objective": "sft", "data.sources": "[]", "data.path": str(path), "train.seq_len": str(seq_len)}
    return Loader(load_config(preset, keys)).stream().batch(0)


@pytest.mark.parametrize(("seq_len", "images"), [(1024, 6), (240, 1)], ids=["packed", "trimmed"])
def test_each_images_pixels_lie_at_its_placeholders_which_are_never_targets(tmp_path, seq_len, images):
    found = batch(tmp_path, map(conversation, range(65, 90, 2)), seq_len)
    np.testing.assert_array_equal(found.grids[..., 0] > 0, found.inputs == PLACEHOLDER)
    assert not found.weights[found.targets == PLACEHOLDER].any()
    assert ((found.grids[..., 0] > 0) & (found.grids[..., 3] == 0)).sum(1).max() == images
    for row, at in np.argwhere(found.inputs == PLACEHOLDER):
        reply = found.targets[row, at:][found.weights[row, at:] > 0]
        assert set(found.pixels[row, at]) == {next(x for x in reply if 65 <= x <= 90)}


def test_an_image_that_cannot_be_used_is_named(tmp_path):
    def showing(url):
        return [[{"role": "user", "content": [{"type": "image_url", "image_url": url}]}, *conversation(65)]]

    for conversations, preset, message in [
        (showing("http://127.0.0.1:9/a.png"), "vision", "line 1: in message 1.*No URL is fetched"),
        (showing({"url": "data:image/png;base64,AAAA"}), "vision", "line 1: in message 1.*damaged"),
        ([conversation(65)], "smoke", "only text is read .a model with a tower"),
    ]:
        with pytest.raises(InputError, match=message):
            batch(tmp_path, conversations, 1024, preset)
