"""What a user has who pins a pair: the other libraries of its day, and small packages that all of them accept."""

from __future__ import annotations

import json
import os
from pathlib import Path

from tools import releases, stacks
from tools.pairs.grid import Pair, name_of

HOME = stacks.HOME / "sweep"
UNDECLARED = ("requests", "rich", "setuptools")  # some releases of trl import the first two, and DeepSpeed the last


def era(pair: Pair) -> str:
    anchor = next((release for release in pair if release.library == "transformers"), pair[0])
    return releases.era(anchor.library, anchor.version)


def pins(pair: Pair) -> list[str]:
    """Every package of the pair's environment, as uv resolves it. None at all if the pair clashes over a third one."""
    path = HOME / "pins" / f"{name_of(pair)}.json"
    if not path.exists():
        chosen = _resolve(pair)
        if any(pin.startswith("numpy==1.") for pin in chosen) and any(pin.startswith("pyarrow") for pin in chosen):
            chosen = _resolve(pair, "pyarrow<19")  # later ones may need NumPy 2, without declaring it
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(chosen))
    return list(json.loads(path.read_text()))


def search_path(chosen: list[str]) -> str:
    site = HOME / "site-packages"  # dill, under datasets, pickles by value any module that is not in such a folder
    if not site.is_symlink():
        site.symlink_to(stacks.HOME / "overlays")
    folders = [site / stacks.overlay(pin).name for pin in chosen if not pin.startswith(stacks.TORCH_BRINGS)]
    return os.pathsep.join(map(str, folders))


def python() -> Path:
    """A Python that holds only this checkout and what that needs."""
    folder = HOME / "python"

    def build() -> None:
        stacks.uv("venv", "--python", stacks.PYTHON, folder)
        stacks.uv("pip", "install", "--python", folder, "--editable", stacks.ROOT)

    stacks.build_once(folder, str(stacks.ROOT), build)
    return folder / "bin" / "python"


def _resolve(pair: Pair, *more: str) -> list[str]:
    stack = era(pair)
    torch = [pin for pin in stacks.pins_of(stack) if pin.startswith("torch==") and pair[0].library != "torch"]
    return releases.resolved(stack, [*map(str, pair), *torch, "transformers", "accelerate", "peft", *UNDECLARED, *more])
