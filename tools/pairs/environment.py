"""What a user has who pins a pair: the other libraries of its day, and small packages that all of them accept."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from compatshim.versions import satisfies
from tools import stacks
from tools.pairs.grid import Pair, name_of

HOME = stacks.HOME / "sweep"
# The stack that stands round a release: the first whose bound it is under, or else the newest.
ERAS = {
    "torch": {"2023": "<2.3", "2024": "<2.6", "2025": "<2.13"},
    "transformers": {"2023": "<4.40", "2024": "<4.52", "2025": "<5"},
    "accelerate": {"2023": "<0.34", "2024": "<1.3", "2025": "<1.13"},
}
UNDECLARED = ("requests", "rich", "setuptools")  # some releases of trl import the first two, and DeepSpeed the last
TORCH_BRINGS = ("torch", "triton", "nvidia-", "cuda-")


def era(pair: Pair) -> str:
    anchor = next((release for release in pair if release.library == "transformers"), pair[0])
    return next((name for name, bound in ERAS[anchor.library].items() if satisfies(anchor.version, bound)), "2026")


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
    (torch,) = (pin for pin in chosen if pin.startswith("torch=="))
    site = HOME / "site-packages"  # dill, under datasets, pickles by value any module that is not in such a folder
    if not site.is_symlink():
        site.symlink_to(stacks.HOME / "overlays")
    folders = [site / stacks.overlay(pin).name for pin in chosen if not pin.startswith(TORCH_BRINGS)]
    return os.pathsep.join(map(str, [*folders, _torch(torch)]))


def python() -> Path:
    """A Python that holds only this checkout and what that needs."""
    folder = HOME / "python"

    def build() -> None:
        stacks.uv("venv", "--python", stacks.PYTHON, folder)
        stacks.uv("pip", "install", "--python", folder, "--editable", stacks.ROOT)

    stacks.build_once(folder, str(stacks.ROOT), build)
    return folder / "bin" / "python"


def _resolve(pair: Pair, *more: str) -> list[str]:
    usual = stacks.pins_of(era(pair))
    torch = [pin for pin in usual if pin.startswith("torch==") and pair[0].library != "torch"]
    wanted = [*map(str, pair), *torch, "transformers", "accelerate", "peft", *UNDECLARED, *more]
    with tempfile.TemporaryDirectory() as folder:
        preferred = Path(folder) / "pins.txt"  # uv keeps what it can of the versions in its output file
        preferred.write_text("\n".join(usual))
        options = ("--python", stacks.PYTHON, "--no-header", "--no-annotate", "--output-file", str(preferred))
        done = subprocess.run(
            [stacks.tool("uv"), "--quiet", "pip", "compile", *options, "-"],
            input="\n".join(wanted),
            env=stacks.uv_variables(),
            capture_output=True,
            text=True,
        )
        if done.returncode and "No solution found" not in done.stderr:
            raise RuntimeError(f"uv can't resolve {name_of(pair)}: {done.stderr}")
        return [] if done.returncode else preferred.read_text().split()


def _torch(pin: str) -> Path:
    """In one folder with its CUDA libraries, which it finds by a relative path."""
    folder = HOME / pin

    def build() -> None:
        stacks.uv("pip", "install", "--python", stacks.PYTHON, "--target", folder, pin)
        for triton in folder.glob("triton*"):  # DeepSpeed imports it if it is there, and it can fail without a GPU
            shutil.rmtree(triton)

    stacks.build_once(folder, pin, build)
    return folder
