"""Which patches have changed the outcome of this process, and the notes through which a job's parent learns of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from compatshim.messages import compiling, warn

FOLDER = "COMPATSHIM_EFFECTS"  # where each process leaves an empty file, named by the id, for a patch that took effect

Mark = Callable[[], None]

marked: set[str] = set()


def mark(patch_id: str) -> None:
    """Compiled code is asked about first: a graph that had read `marked` would be compiled again when that grows."""
    if compiling() or patch_id in marked:
        return
    marked.add(patch_id)
    if folder := os.environ.get(FOLDER):
        with contextlib.suppress(OSError):  # another machine may lack the folder, and the job matters more
            Path(folder, patch_id).touch()  # at once, because a rank that is killed runs no exit handler


def noted_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*"))


def marker(module_name: str) -> Mark:
    """`took_effect = marker(__name__)`, for a patch to call where it changes the outcome."""
    patch_id = _id_of(module_name)
    return lambda: mark(patch_id)


def announcer(module_name: str) -> Callable[..., None]:
    """`say = announcer(__name__)` gives a patch its voice. What it says marks the patch, unless it is only `advice`."""
    patch_id = _id_of(module_name)

    def say(message: str, *, topic: str | None = None, advice: bool = False) -> None:
        if not compiling():
            if not advice:
                mark(patch_id)
            warn(f"{patch_id}: {message}", topic=topic and f"{patch_id}: {topic}")

    return say


def _id_of(module_name: str) -> str:
    return ".".join(module_name.split(".")[-2:])
