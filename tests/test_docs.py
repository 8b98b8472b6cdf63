"""The manual's links, paths and commands lead somewhere."""

import importlib
import pathlib
import re
import shlex

import pytest

from k3train.cli import main
from k3train.launch import common

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)

pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_named_paths_exist(page):
    paths = re.findall(r"(?<![\w/.])(?:k3train|scripts|examples|launch|tests)/[\w./-]*", page.read_text())
    assert [path for path in paths if not (ROOT / path.rstrip(".")).exists()] == []


def commands(page):
    """Those in code blocks, and those in a sentence that have a flag and are no mere pattern."""
    blocks = "\n".join(FENCE.findall(page.read_text())).replace("\\\n", "")
    inline = re.findall(r"`(k3train [a-z][^`|]* --[^`]*)`", prose(page))
    lines = re.findall(r"^k3train [a-z].*", blocks, re.MULTILINE) + inline
    return [shlex.split(line, comments=True)[1:] for line in lines if "--help" not in line]


class Parsed(Exception):
    """Stops a launcher before it does anything."""


def test_commands_parse(page, monkeypatch):
    parser, parse = main.build_parser(), common.parse

    def only_parse(*args, **kwargs):
        raise Parsed(parse(*args, **kwargs))

    monkeypatch.setattr(common, "parse", only_parse)
    for words in commands(page):
        if words[0] == "launch":
            with pytest.raises(Parsed) as stop:
                importlib.import_module(f"k3train.launch.{words[1].replace('-', '_')}").main(words[2:])
            (options,) = stop.value.args
            # A launcher hands on what it does not know, so a misspelt option would pass unseen.
            assert all(word.startswith(("--time=", "--zone=")) for word in options.extra), words
            words = ["train", *options.train]
        rest, overrides = main.split_overrides(words)
        parser.parse_args(rest)
        reference = (ROOT / "docs" / "config.md").read_text()
        assert [key for key in overrides if f"| `{key}` |" not in reference] == []
