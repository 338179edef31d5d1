"""The last release that had each removed name, field and keyword. `make surface` writes the data."""

from __future__ import annotations

import functools
import json
from pathlib import Path

from packaging.version import Version

from compatshim import versions


@functools.cache
def last_releases(part: str, owner: str) -> dict[str, str]:
    """`part` is "names", "fields" or "keywords", and `owner` a module or a class."""
    return {name: release for release, names in _data()[part].get(owner, {}).items() for name in names.split()}


def owners(part: str) -> list[str]:
    return list(_data()[part])


def is_gone(library: str, last_release: str) -> bool:
    installed = versions.find(library)
    if installed is None or installed.version is None:
        return False
    return Version(installed.version).release[:2] > Version(last_release).release[:2]


def refusal(name: str, library: str, last_release: str, instead: str) -> str:
    return (
        f"compatshim: {name} was removed from {library}, and can't be restored. The last release that had it is"
        f" {last_release}: pip install '{library}=={last_release}.*'. {instead}"
    )


class RemovedArgument(TypeError, ValueError):
    """A TypeError, as for any unknown keyword, and a ValueError, as for any unknown option."""


@functools.cache
def _data() -> dict[str, dict[str, dict[str, str]]]:
    data: dict[str, dict[str, dict[str, str]]] = json.loads(Path(__file__).with_suffix(".json").read_text())
    return data
