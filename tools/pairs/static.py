"""The static pass: names that one library imports from the other, and that aren't there."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from tools import stacks
from tools.pairs import grid
from tools.pairs.grid import Release
from tools.pairs.source import Import, Source, unconditional_imports

CACHE = stacks.HOME / "sweep" / "static"
Missing = dict[str, str]  # for each name, "import" or "call", and a file that imports it then


def partners(library: str) -> list[str]:
    return [other for axis in grid.AXES if library in axis for other in axis if other != library]


def run() -> dict[str, Missing]:
    """What is missing in each accepted pair, by the pair's name."""
    everyone = [release for library in grid.SINCE for release in grid.minors(library)]
    mentions = {release: _mentions(release) for release in everyone}
    wanted: dict[str, set[Import]] = {library: set() for library in grid.SINCE}
    for found in mentions.values():
        for name in found:
            wanted[name.module.partition(".")[0]].add(name)
    absent = {release: _absent(release, wanted[release.library]) for release in everyone}

    def missing(user: Release, provider: Release) -> Missing:
        found: Missing = {}
        for name in sorted(mentions[user].keys() & absent[provider], key=str):
            moments = ((unconditional_imports(user.folder / file).get(name), file) for file in mentions[user][name])
            if uses := [f"{moment} {file}" for moment, file in moments if moment]:
                found[str(name)] = min(uses, key=lambda use: (use.startswith("call"), use.count("/"), use))
        return found

    return {
        grid.name_of((first, second)): {**missing(first, second), **missing(second, first)}
        for rows, columns in grid.AXES
        for first in grid.minors(rows)
        for second in grid.minors(columns)
        if grid.accepted(first, second)
    }


def _mentions(release: Release) -> dict[Import, list[str]]:
    def read() -> list[Any]:
        folder = release.folder
        source = Source(folder, release.library)
        found = [item for other in partners(release.library) for item in source.mentions(other).items()]
        return [[name.module, name.name, [str(path.relative_to(folder)) for path in paths]] for name, paths in found]

    return {Import(module, name): files for module, name, files in _cached(f"{release} mentions", "", read)}


def _absent(release: Release, wanted: set[Import]) -> set[Import]:
    def read() -> list[Any]:
        source = Source(release.folder, release.library)
        return [[name.module, name.name] for name in wanted if not source.provides(name)]

    return {Import(*row) for row in _cached(f"{release} lacks", " ".join(sorted(map(str, wanted))), read)}


def _cached(name: str, question: str, read: Callable[[], list[Any]]) -> Any:
    """A release never changes, so each is read once."""
    path = CACHE / f"{name}.json"
    if not path.exists() or json.loads(path.read_text())["question"] != question:
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"question": question, "answer": read()}))
    return json.loads(path.read_text())["answer"]
