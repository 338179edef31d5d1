"""Builds the pinned stacks of stacks/ under .stacks/, with uv. Usage: python -m tools.stacks NAME..."""

from __future__ import annotations

import fcntl
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".stacks"
PYTHON = "3.11"  # the one release for which every pin has a wheel; uv fetches it if the machine lacks it
TORCH_BRINGS = ("triton", "nvidia-", "cuda-")
PIP_SETTINGS = {"PIP_CERT": "SSL_CERT_FILE", "PIP_FIND_LINKS": "UV_FIND_LINKS", "PIP_INDEX_URL": "UV_DEFAULT_INDEX"}


@functools.cache
def pins_of(name: str) -> list[str]:
    return (ROOT / "stacks" / f"{name}.txt").read_text().split()


def stack(name: str) -> Path:
    """The Python of a stack that holds this checkout as an editable install."""
    folder, pins = HOME / name, pins_of(name)

    def build() -> None:
        uv("venv", "--python", PYTHON, folder)
        install = ("pip", "install", "--python", folder)
        uv(*install, *(pin for pin in pins if not pin.startswith("deepspeed")))
        uv(*install, "--no-build-isolation", *pins)  # DeepSpeed's build imports torch
        uv(*install, "--no-deps", "--editable", ROOT)

    build_once(folder, "\n".join([*pins, str(ROOT)]), build)
    return folder / "bin" / "python"


def overlay(pin: str) -> Path:
    """A folder that holds one package, to put ahead of a stack on PYTHONPATH."""
    folder = HOME / "overlays" / pin

    def build() -> None:
        uv("pip", "install", "--python", PYTHON, "--no-deps", "--target", folder, pin, *cuda_libraries_of(pin))

    build_once(folder, pin, build)
    return folder


def cuda_libraries_of(pin: str) -> list[str]:
    """torch finds them by a relative path. Triton is left out: DeepSpeed imports it, and it can fail without a GPU."""
    if not pin.startswith("torch=="):
        return []
    needed = uv("pip", "compile", "--python", PYTHON, "--no-header", "--no-annotate", "-", given=pin)
    return [other for other in needed.split() if other.startswith(("nvidia-", "cuda-"))]


def environment(pins: Iterable[str]) -> dict[str, str]:
    """This process's variables, with `pins` ahead of the stack's own packages."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(str(overlay(pin)) for pin in pins)}


def tool(name: str) -> Path:
    """uv, ruff or mypy, as pinned in stacks/tools.txt."""
    folder, pins = HOME / "tools", ROOT / "stacks" / "tools.txt"

    def build() -> None:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "-qq", "-r", pins], check=True)

    build_once(folder, pins.read_text(), build)
    return folder / "bin" / name


def uv(*arguments: str | Path, given: str = "") -> str:
    return subprocess.check_output([tool("uv"), "--quiet", *arguments], input=given, text=True, env=uv_variables())


def uv_variables() -> dict[str, str]:
    from_pip = {ours: os.environ[pips] for pips, ours in PIP_SETTINGS.items() if pips in os.environ}
    return {"UV_HTTP_TIMEOUT": "600", **from_pip, **os.environ}


def build_once(folder: Path, recipe: str, build: Callable[[], object]) -> None:
    """Build again when the recipe has changed, or the last build was interrupted."""
    stamp = folder / ".recipe"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != recipe:
            print(f"Setting up {folder.relative_to(ROOT)}", file=sys.stderr, flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            build()
            stamp.write_text(recipe)


if __name__ == "__main__":
    for requested in sys.argv[1:]:
        if requested == "tools":
            tool("uv")
        else:
            stack(requested)
