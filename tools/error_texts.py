"""Spells out a patch's `errors`, so that a search for the words of a message finds the patch."""

from __future__ import annotations

import re

from compatshim.signatures import REMOVED

LOOKAHEAD = re.compile(r"\(\?!.*?\)")
INNERMOST_GROUP = re.compile(r"(?<!\\)\(((?:\\.|[^()\\])*)\)(\??)")
ANYTHING = re.compile(r"(\\[wd]|\[\\w\.\]|\.)[*+]| \.\.\. ")
LETTERS = re.compile(r"\[(\w+)\]")


def spelled_out(signature: str) -> list[str]:
    message = LOOKAHEAD.sub("", REMOVED.sub("NAME", signature)).rpartition(" >> ")[2]
    message = LETTERS.sub(lambda found: f"({'|'.join(found[1])})", ANYTHING.sub("…", message))
    texts = (re.sub(r"\\b|[\\?$]", "", text) for text in _alternatives(message))
    return list(dict.fromkeys(texts))


def _alternatives(pattern: str) -> list[str]:
    group = INNERMOST_GROUP.search(pattern)
    if group is None:
        return pattern.split("|")
    choices = [*group[1].split("|"), *([""] if group[2] else [])]
    before, after = pattern[: group.start()], pattern[group.end() :]
    return [text for choice in choices for text in _alternatives(before + choice + after)]
