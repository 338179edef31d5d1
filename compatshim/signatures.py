"""Matches an error from a log with the patches that answer it.

A patch's `errors` are regular expressions for the message. Where other code could raise the same message, write
`FRAME >> MESSAGE`: the traceback must then match FRAME too. In `MESSAGE ... MORE`, MORE may be on a following line.
`{fields:X}`, `{keywords:X}` and `{names:X}` stand for what the classes or modules that match X have lost.
"""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Iterable

from compatshim import catalog
from compatshim.logs import Error

REMOVED = re.compile(r"\{(fields|keywords|names):([^}]+)\}")


def answers(errors: Iterable[Error]) -> dict[str, str]:
    """Each patch that answers one of the errors, with the first such message."""
    found: dict[str, str] = {}
    for error in errors:
        for patch_id, frame, rest in _candidates(error.message):
            if patch_id in found or (rest and not rest.search(error.continued)):
                continue
            if frame is None or frame.search(error.traceback):
                found[patch_id] = error.message
    return found


@functools.lru_cache(maxsize=1024)  # a failing job repeats itself
def _candidates(message: str) -> list[tuple[str, re.Pattern[str] | None, re.Pattern[str] | None]]:
    return [(patch_id, frame, rest) for patch_id, frame, first, rest in _signatures() if first.search(message)]


@functools.cache
def _signatures() -> list[tuple[str, re.Pattern[str] | None, re.Pattern[str], re.Pattern[str] | None]]:
    compiled = []
    for patch_id, patch in catalog.declarations().items():
        for signature in patch.errors:
            frame, _, message = REMOVED.sub(_removed, signature).rpartition(" >> ")
            first, _, rest = message.partition(" ... ")
            compiled.append(
                (patch_id, re.compile(frame) if frame else None, re.compile(first), re.compile(rest) if rest else None)
            )
    return compiled


def _removed(placeholder: re.Match[str]) -> str:
    removed = importlib.import_module("compatshim.patches._removed")
    owners = (owner for owner in removed.owners(placeholder[1]) if re.fullmatch(placeholder[2], owner))
    return (
        f"(?:{'|'.join(sorted({name for owner in owners for name in removed.last_releases(placeholder[1], owner)}))})"
    )
