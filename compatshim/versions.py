"""Installed versions, read from files so that no library is imported, and the ranges that patches name."""

from __future__ import annotations

import functools
import importlib.util
import re
import sys
from collections.abc import Iterable
from operator import eq, ge, gt, le, lt, ne
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

# Where the libraries state their version: torch, most others, DeepSpeed.
VERSION_MODULES = ("version.py", "__init__.py", "git_version_info_installed.py")
CHECKOUT_FILES = ("VERSION", "version.txt")  # trl's and DeepSpeed's, beside the package
ASSIGNMENT = re.compile(r"""^(?:__version__|version)\s*(?::\s*str\s*)?=\s*["']([^"'\n]*)["']""", re.MULTILINE)
METADATA_FIELD = re.compile(r"^Version: *(\S+)", re.MULTILINE)
CLAUSE = re.compile(r"([<>]=?|[=!]=) *(\d+(?:\.\d+)*)(\.\*)?")
COMPARISONS = {"<": lt, "<=": le, "==": eq, "!=": ne, ">=": ge, ">": gt}
NEWEST_TESTED = {
    "torch": "2.16.0",
    "transformers": "5.27.1",
    "accelerate": "1.16.0",
    "trl": "1.20.0",
    "peft": "0.22.0",
    "deepspeed": "0.20.3",
}
MOST_CERTAIN_FIRST = ("not installed", "not needed", "unknown version")

_origins: dict[tuple[str, ...], str] = {}  # by library and sys.path. A miss isn't kept: a notebook may install it next.


class Installed(NamedTuple):
    """A library that can be imported. Its version is None when `problem` says why it can't be read."""

    version: str | None
    problem: str = ""


class Refusal(NamedTuple):
    state: str
    reason: str


def find(library: str) -> Installed | None:
    """The copy of `library` that this process has imported, or would import."""
    origin = _origin(library)
    return None if origin is None else _read(library, origin)


@functools.cache
def satisfies(version: str, specifier: str) -> bool:
    """Vendor builds and pre-releases, such as 2.5.0a0+nv24.08 and 4.47.0.dev0, count as their release."""
    return all(_meets(_release(version), clause.strip()) for clause in specifier.split(",") if clause.strip())


@functools.cache
def _release(version: str) -> tuple[int, ...]:
    return Version(version).release


def _meets(release: tuple[int, ...], clause: str) -> bool:
    """packaging's specifiers would slow every job's start, for forms that no range uses."""
    parts = CLAUSE.fullmatch(clause)
    if parts is None:
        raise ValueError(f"'{clause}' is not a comparison with a release, such as '>=4.46' or '==4.51.*'")
    bound = tuple(map(int, parts[2].split(".")))
    length = len(bound) if parts[3] else max(len(bound), len(release))
    return bool(COMPARISONS[parts[1]](*((side + (0,) * length)[:length] for side in (release, bound))))


def holds(condition: str) -> bool:
    return refusal([condition]) is None


def refusal(conditions: Iterable[str]) -> Refusal | None:
    """Why the installed versions miss `conditions`, or None if they meet all. A condition may use ` or `."""
    found = []
    for condition in conditions:
        misses = [_miss(alternative) for alternative in condition.split(" or ")]
        if all(misses):
            state = max((miss.state for miss in misses if miss), key=MOST_CERTAIN_FIRST.index)
            found.append(Refusal(state, " and ".join(miss.reason for miss in misses if miss)))
    return min(found, key=lambda miss: MOST_CERTAIN_FIRST.index(miss.state), default=None)


def libraries_in(conditions: Iterable[str]) -> list[str]:
    names = (split(alternative)[0] for condition in conditions for alternative in condition.split(" or "))
    return list(dict.fromkeys(names))


@functools.cache
def split(requirement: str) -> tuple[str, str]:
    library, specifier = re.split(r"(?=[<>=!~])|$", requirement, maxsplit=1)
    return library.strip(), specifier.strip()


def _miss(requirement: str) -> Refusal | None:
    library, specifier = split(requirement)
    installed = find(library)
    if installed is None:
        return Refusal("not installed", f"{library} is not installed")
    if installed.version is None:
        return Refusal("unknown version", installed.problem)
    if not satisfies(installed.version, specifier):
        return Refusal("not needed", f"{library} {installed.version} is not {specifier}")
    return None


def _origin(library: str) -> str | None:
    if library in sys.modules:
        module = sys.modules[library]
        origin: str | None = getattr(module, "__dict__", {}).get("__file__")
        return origin
    search = (library, *sys.path)
    if search not in _origins:
        spec = importlib.util.find_spec(library)
        if spec is None or spec.origin is None or not spec.has_location:  # a bare folder has no location
            return None
        _origins[search] = spec.origin
    return _origins[search]


@functools.cache
def _read(library: str, file: str) -> Installed:
    origin = Path(file)
    if origin.stem != "__init__":
        return Installed(None, f"{origin} hides the {library} package")
    stated = _beside(origin.parent) or _in_metadata(library, origin.parent.parent) or _in_checkout(origin.parent.parent)
    if not stated:
        return Installed(None, f"no version of {library} is stated in or beside {origin.parent}")
    if len(stated) > 1:
        return Installed(None, f"{origin.parent.parent} has metadata for {library} {' and '.join(stated)}")
    try:
        Version(stated[0])
    except InvalidVersion:
        return Installed(None, f"{library} in {origin.parent} states the unreadable version '{stated[0]}'")
    return Installed(stated[0])


def _beside(package: Path) -> list[str]:
    matches = (ASSIGNMENT.search(_text(package / name)) for name in VERSION_MODULES)
    return next(([match[1]] for match in matches if match), [])


def _in_metadata(library: str, site: Path) -> list[str]:
    matches = (METADATA_FIELD.search(_text(info / "METADATA")) for info in site.glob(f"{library}-*.dist-info"))
    return sorted({match[1] for match in matches if match})


def _in_checkout(root: Path) -> list[str]:
    if not (root / "setup.py").exists() and not (root / "pyproject.toml").exists():
        return []
    return [text for name in CHECKOUT_FILES if (text := _text(root / name).strip())][:1]


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""
