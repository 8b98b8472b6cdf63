"""The styles and perspectives that a text is rephrased in, and what the model is told."""

import functools
import itertools
import random
from typing import NamedTuple

from k3train.config.files import presets_folder, read_yaml
from k3train.errors import InputError

VERSION = 1
_TASK = (
    "Rewrite the text below in your own words, {how}. Keep its language. Keep every fact, and write every "
    "number, name and formula exactly as it is there. Add nothing. Reply with the rewritten text alone.\n\n"
)
_BEFORE = "It goes on from this, which is already rewritten. Do not repeat it.\n<before>\n{}\n</before>\n\n"
_JUDGE = (
    "Does the second text state every fact of the first, and no other? Wording and order do not matter. "
    "Reply with YES or NO, and then a short reason.\n\n<first>\n{}\n</first>\n\n<second>\n{}\n</second>"
)


class Style(NamedTuple):
    name: str
    perspective: str | None
    how: str

    def prompt(self, text: str, before: str) -> str:
        return f"{_TASK.format(how=self.how)}{_BEFORE.format(before) * bool(before)}<text>\n{text}\n</text>"


def judge_prompt(source: str, text: str) -> str:
    return _JUDGE.format(source, text)


class Styles:
    """From a YAML file, or the shipped one."""

    def __init__(self, path: str | None) -> None:
        values = read_yaml(path := path or str(presets_folder() / "styles.yaml"))
        self.styles, self.perspectives = values.pop("styles", None), values.pop("perspectives", None) or {}
        if values.pop("version", VERSION) != VERSION or values or not self.styles:
            raise InputError(
                f"{path}: must have `styles`, and may have `perspectives` and `version: {VERSION}`."
            )
        for own in (self.styles, self.perspectives):
            if not isinstance(own, dict) or not all(
                isinstance(x, str) and x for x in itertools.chain(*own.items())
            ):
                raise InputError(f"{path}: each style or perspective must be `NAME: how to write`.")

    @functools.cached_property
    def _views(self) -> list[str | None]:
        return sorted(self.perspectives) or [None]

    def draw(self, document: str, variant: int) -> Style:
        """A document has every style before any again, and then each with its next perspective."""
        rng = random.Random(document)
        turn, place = divmod(variant, len(names := rng.sample(sorted(self.styles), len(self.styles))))
        view = self._views[(rng.randrange(len(self._views)) + place + turn) % len(self._views)]
        return Style(
            names[place],
            view,
            ", ".join(filter(None, (self.styles[names[place]], self.perspectives.get(view)))),
        )
