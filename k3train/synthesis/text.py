"""Cuts text at its own joints: into chunks to rephrase, and into sentences to check."""

import re
from collections.abc import Iterator

_JOINTS = [re.compile(x) for x in (r"\n[ \t]*\n\s*", r"[.!?][\"')\]]*\s+|[。！？]", r"\n\s*", r"\s+")]
_ABBREVIATION = re.compile(r"(\b[A-Z]|\b(Mrs?|Ms|Dr|Prof|St|Inc|Ltd|Co|Corp|vs|al|cf|ca|ed|pp?)|\w\.\w)\.$")
_SENTENCE_END = re.compile(
    r"^#+ .*|(?<![.!?])[.!?]++[\"')\]”’]*+(?=\s++[^a-z])|[。！？]|\n[ \t]*+(?=\n|[-*•] |#+ |\d+[.)] |[QA]: )",
    re.MULTILINE,
)
_MARKER = re.compile(
    r"^[ \t>]*(?:[-*•] +|\d{1,2}[.)] +|\**(?:Q|A|Question|Answer) ?\d*[:.]\** +)", re.MULTILINE
)


def chunks(text: str, most: int) -> Iterator[str]:
    """They join to the text. All but the last end at the strongest joint past half of their even share."""
    start = 0
    while (left := len(text) - start) > most:
        # The last two share what is left, so that neither is a scrap.
        window = text[start : start + min(most, left * 2 // 3)]
        ends = ([x.end() for x in joint.finditer(window, len(window) // 2)] for joint in _JOINTS)
        size = next((own[-1] for own in ends if own), len(window))
        yield window[:size]
        start += size
    yield text[start:]


def passages(text: str, most: int) -> list[str]:
    """Its chunks, without the white space around them."""
    return list(filter(None, map(str.strip, chunks(text, most))))


def without_markers(text: str) -> str:
    """Those of lists and of questions, and Markdown's bold."""
    return _MARKER.sub("\n", text).replace("**", "")


def sentences(text: str) -> list[str]:
    found, start = [], 0
    for end in (x.end() for x in _SENTENCE_END.finditer(text)):
        if text.startswith("\n", end) or not _ABBREVIATION.search(text[max(start, end - 8) : end]):
            found.append(text[start:end])
            start = end
    return [own for x in (*found, text[start:]) if (own := " ".join(x.split()))]
