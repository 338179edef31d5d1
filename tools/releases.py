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
from tools import stacks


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


@functools.cache
def _newest(requirement: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        pinned = Path(folder) / "pinned.txt"
        options = ("--python", stacks.PYTHON, "--no-deps", "--no-header", "--no-annotate", "--output-file", pinned)
        stacks.uv("pip", "compile", *options, "-", given=requirement)
        return pinned.read_text().strip()
