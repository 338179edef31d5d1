"""The pairs of releases that the sweep covers: those whose declared requirements accept each other."""

from __future__ import annotations

import functools
import importlib.metadata
import shutil
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tools import releases, stacks

# The first minor release of each after June 2023; for torch, the one that was current then.
SINCE = {"torch": "2.0", "transformers": "4.31", "accelerate": "0.21", "trl": "0.5", "peft": "0.4", "deepspeed": "0.10"}
AXES = (
    ("transformers", "accelerate"),
    ("transformers", "peft"),
    ("transformers", "trl"),
    ("transformers", "deepspeed"),
    ("accelerate", "peft"),
    ("accelerate", "deepspeed"),
    ("torch", "deepspeed"),
    ("torch", "transformers"),
)


@dataclass(frozen=True)
class Release:
    library: str
    version: str

    @classmethod
    def of(cls, pin: str) -> Release:
        library, separator, version = pin.partition("==")
        if library not in SINCE or not separator:
            raise ValueError(f"'{pin}' is not LIBRARY==VERSION, with one of {', '.join(SINCE)}")
        return cls(library, version)

    def __str__(self) -> str:
        return f"{self.library}=={self.version}"

    @property
    def folder(self) -> Path:
        """Holds the package and its metadata."""
        return _torch_source(str(self)) if self.library == "torch" else stacks.overlay(str(self))

    def wants(self, library: str) -> SpecifierSet:
        """What the release requires of `library`, and the floor in the extra of that name, which it checks itself."""
        clauses = (
            str(clause)
            for needed in _declared(self)
            if needed.name == library
            for clause in needed.specifier
            if needed.marker is None
            or needed.marker.evaluate({"extra": ""})
            or (needed.marker.evaluate({"extra": library}) and clause.operator == ">=")
        )
        return SpecifierSet(",".join(clauses))


Pair = tuple[Release, Release]


@functools.cache
def minors(library: str) -> list[Release]:
    return [Release(library, version.public) for version in releases.minors(library, SINCE[library])]


def accepted(first: Release, second: Release) -> bool:
    return second.version in first.wants(second.library) and first.version in second.wants(first.library)


def name_of(pair: Pair) -> str:
    return " ".join(map(str, pair))


def pair_named(name: str) -> Pair:
    first, second = map(Release.of, name.split())
    return first, second


def axis_of(name: str) -> tuple[str, str]:
    first, second = pair_named(name)
    return first.library, second.library


@functools.cache
def _declared(release: Release) -> list[Requirement]:
    (distribution,) = importlib.metadata.distributions(path=[str(release.folder)])
    return [Requirement(text) for text in distribution.requires or [] if text.startswith(tuple(SINCE))]


@functools.cache
def _torch_source(pin: str) -> Path:
    """The macOS wheel has the same Python files as the Linux one, at a tenth of the size."""
    folder = stacks.HOME / "sources" / pin

    def fetch() -> None:
        options = ("--python-platform", "aarch64-apple-darwin", "--python", stacks.PYTHON, "--no-deps", "--no-cache")
        stacks.uv("pip", "install", *options, "--target", folder, pin)
        for unread in ("lib", "include", "bin"):
            shutil.rmtree(folder / "torch" / unread, ignore_errors=True)

    stacks.build_once(folder, pin, fetch)
    return folder
