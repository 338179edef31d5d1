"""The releases on both sides of each range's ends, and the stack on which a patch's reproducer can run there."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from packaging.utils import canonicalize_name
from packaging.version import Version

from compatshim import settings, versions
from compatshim.conflicts import CONFLICTS
from compatshim.patch import Patch
from compatshim.trigger import LIBRARIES
from tools import matrix, releases, stacks

STACKS = ("2023", "2024", "2025", "2026")
# A range that starts before these starts where support does, and not where the fault does.
OLDEST = {
    "torch": "2.1",
    "transformers": "4.31",
    "accelerate": "0.21",
    "trl": "0.5",
    "peft": "0.5",
    "deepspeed": "0.12",
    "huggingface_hub": "0.17",
    "numpy": "1.26",
}
INSIDE = ("first bad", "last bad", "newest, in range")
KEPT_OF_A_MIX = {*LIBRARIES, "diffusers"}  # and those that the range names; uv chooses the rest again


@dataclass(frozen=True)
class Edge:
    patch_id: str
    role: str
    release: str  # one pin, or for the newest releases those that differ from the stack's
    stack: str = ""  # empty if the reproducer's needs rule the release out
    beside: tuple[str, ...] = ()  # the other libraries that the fault needs

    @property
    def name(self) -> str:
        return f"{self.role}: {self.release}"


def of_range(patch_id: str, patch: Patch) -> Iterator[Edge]:
    for library in versions.libraries_in(patch.when):
        known = _releases(library)
        for earlier, later in zip(known, known[1:]):
            for entry in _hosts(patch_id, library, later):
                before, after = (_meets(patch.when, entry, f"{library}=={side}") for side in (earlier, later))
                if before != after:
                    roles = ("last good", "first bad") if after else ("last bad", "first good")
                    for role, side in zip(roles, (earlier, later)):
                        yield _placed(patch_id, patch, role, library, side, earlier if side == later else later)
                    break


def on_the_newest(patch_id: str, patch: Patch) -> Edge:
    pins = [f"{library}=={_releases(library)[-1]}" for library in LIBRARIES]
    inside = _meets(patch.when, matrix.Entry(STACKS[-1], tuple(pins), ()))
    return Edge(patch_id, "newest, in range" if inside else "newest, out of range", " ".join(pins), STACKS[-1])


def pins_over_the_stack(stack: str, chosen: Iterable[str]) -> list[str] | None:
    """`chosen`, and whatever else must move for them, as uv resolves it. None if they clash."""
    usual, chosen = stacks.pins_of(stack), list(chosen)
    torch = [] if "torch" in _by_name(*chosen) else [pin for pin in usual if pin.startswith("torch==")]
    early_five = versions.satisfies(_by_name(*usual, *chosen)["transformers"], ">=5.0,<5.13")
    kernels = ["kernels<0.13"] if early_five and stack == "2026" else []  # a later one stops their import
    follows_torch = _by_name(*usual).keys() & {"torchvision"}
    found = releases.resolved(stack, [*chosen, *torch, *kernels, *follows_torch, *LIBRARIES, "datasets", "rich"])
    moved = (pin for pin in found if pin.partition("+")[0] not in usual and not pin.startswith(stacks.TORCH_BRINGS))
    return list(moved) if found else None


def _placed(patch_id: str, patch: Patch, role: str, library: str, version: str, across: str) -> Edge:
    pin = f"{library}=={version}"
    for entry in sorted(_hosts(patch_id, library, version), key=lambda entry: _conflicts(entry, pin)):
        is_an_edge = _meets(patch.when, entry, pin) != _meets(patch.when, entry, f"{library}=={across}")
        if is_an_edge and _meets(patch.needs, entry, pin):
            kept = set(map(canonicalize_name, KEPT_OF_A_MIX.union(versions.libraries_in(patch.when)) - {library}))
            beside = (other for other in entry.pins if other.partition("==")[0] in kept)
            return Edge(patch_id, role, pin, entry.stack, tuple(beside))
    return Edge(patch_id, role, pin)


@functools.cache
def _releases(library: str) -> list[str]:
    """Of torch, which takes 5 GB each time, only the last patch release of each minor release."""
    known = releases.minors(library, OLDEST[library]) if library == "torch" else releases.published(library)
    return [version.public for version in known if version >= Version(OLDEST[library])]


def _hosts(patch_id: str, library: str, version: str) -> list[matrix.Entry]:
    """The stack of the release's day, then the matrix's mixes for this patch, then the other stacks."""
    day = int(releases.era(library, version))
    nearest, *others = (matrix.Entry(name, (), ()) for name in sorted(STACKS, key=lambda name: abs(int(name) - day)))
    mixes = [entry for entry in matrix.entries() if entry.pins and settings.matches(patch_id, entry.only)]
    return [nearest, *mixes, *others]


def _conflicts(entry: matrix.Entry, pin: str) -> int:
    """With torch, which is the one library that uv doesn't move."""
    return sum(_meets((row.user, row.used), entry, pin) for row in CONFLICTS if "torch" in row.libraries)


def _meets(conditions: Iterable[str], entry: matrix.Entry, *pins: str) -> bool:
    installed = {**_by_name(*stacks.pins_of(entry.stack), *entry.pins), **_by_name(*pins)}

    def holds(requirement: str) -> bool:
        library, specifier = versions.split(requirement)
        version = installed.get(canonicalize_name(library))
        return version is not None and versions.satisfies(version, specifier)

    return all(any(map(holds, condition.split(" or "))) for condition in conditions)


@functools.cache
def _by_name(*pins: str) -> dict[str, str]:
    return {canonicalize_name(name): version for name, _, version in (pin.partition("==") for pin in pins)}
