"""The libraries' releases, and what each needs beside it to run on one of the pinned stacks."""

from __future__ import annotations

import functools
import importlib.metadata
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from compatshim.trigger import LIBRARIES
from compatshim.versions import satisfies
from tools import stacks

# The stack that stands round a release: the first whose bound it is under, or else the newest.
ERAS = {
    "torch": {"2023": "<2.3", "2024": "<2.6", "2025": "<2.13"},
    "transformers": {"2023": "<4.40", "2024": "<4.52", "2025": "<5"},
    "accelerate": {"2023": "<0.34", "2024": "<1.3", "2025": "<1.13"},
    "trl": {"2023": "<0.9", "2024": "<0.16", "2025": "<0.29"},
    "peft": {"2023": "<0.11", "2024": "<0.15", "2025": "<0.20"},
    "deepspeed": {"2023": "<0.14", "2024": "<0.16", "2025": "<0.19.6"},
    "huggingface_hub": {"2023": "<0.25", "2024": "<0.34", "2025": "<1"},
    "numpy": {"2024": "<2", "2025": "<2.4"},
}


def era(library: str, version: str) -> str:
    return next((name for name, bound in ERAS[library].items() if satisfies(version, bound)), "2026")


@functools.cache
def published(library: str) -> list[Version]:
    """Every final release, oldest first."""
    command = [str(stacks.tool("pip")), "index", "versions", library]
    listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    return sorted(map(Version, re.findall(r"Available versions: (.*)", listing)[0].split(", ")))


def minors(library: str, since: str) -> list[Version]:
    """The last patch release of each minor release."""
    return list({version.release[:2]: version for version in published(library) if version >= Version(since)}.values())


def requirements(pin: str) -> list[Requirement]:
    """What the release declares, without its extras."""
    (distribution,) = importlib.metadata.distributions(path=[str(stacks.overlay(pin))])
    declared = map(Requirement, distribution.requires or [])
    return [needed for needed in declared if needed.marker is None or needed.marker.evaluate({"extra": ""})]


def with_companions(stack: str, pins: Sequence[str]) -> list[str]:
    """`pins`, and the smaller packages, such as tokenizers, that they need in another version than the stack's."""
    versions = {canonicalize_name(pin.split("==")[0]): pin.split("==")[1] for pin in [*stacks.pins_of(stack), *pins]}
    chosen = list(pins)
    for pin in chosen:  # grows, because a companion has requirements too
        for needed in requirements(pin):
            name = canonicalize_name(needed.name)
            settled = name in LIBRARIES or name in (canonicalize_name(other.split("==")[0]) for other in chosen)
            if not settled and not (name in versions and needed.specifier.contains(versions[name], prereleases=True)):
                chosen.append(_newest(f"{name}{needed.specifier}"))
    return chosen


def resolved(stack: str, wanted: Sequence[str]) -> list[str]:
    """Every package that `wanted` takes, in the stack's version where it can be. None at all if they clash."""
    with tempfile.TemporaryDirectory() as folder:
        preferred = Path(folder) / "pins.txt"  # uv keeps what it can of the versions in its output file
        preferred.write_text("\n".join(stacks.pins_of(stack)))
        options = ("--python", stacks.PYTHON, "--no-header", "--no-annotate", "--output-file", str(preferred))
        done = subprocess.run(
            [stacks.tool("uv"), "--quiet", "pip", "compile", *options, "-"],
            input="\n".join(wanted),
            env=stacks.uv_variables(),
            capture_output=True,
            text=True,
        )
        if done.returncode and "No solution found" not in done.stderr:
            raise RuntimeError(f"uv can't resolve {' '.join(wanted)}: {done.stderr}")
        return [] if done.returncode else preferred.read_text().split()


@functools.cache
def _newest(requirement: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        pinned = Path(folder) / "pinned.txt"
        options = ("--python", stacks.PYTHON, "--no-deps", "--no-header", "--no-annotate", "--output-file", pinned)
        stacks.uv("pip", "compile", *options, "-", given=requirement)
        return pinned.read_text().strip()
