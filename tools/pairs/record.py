"""The form of docs/pairs.json."""

from __future__ import annotations

import json
from typing import Any

from packaging.version import Version

from tools import stacks
from tools.pairs import grid
from tools.pairs.static import Missing

DATA = stacks.ROOT / "docs" / "pairs.json"
REFUSED, WHOLE, MISSING = " ", ".", "x"  # a cell of a grid; MISSING is for a name that a file needs to be imported


def of_static_pass(missing: dict[str, Missing]) -> dict[str, Any]:
    def cell(pair: grid.Pair) -> str:
        found = missing.get(grid.name_of(pair))
        return (
            REFUSED if found is None else MISSING if any(use.startswith("import") for use in found.values()) else WHOLE
        )

    grids = {
        f"{across} {down}": [
            "".join(cell((first, second)) for first in grid.minors(across)) for second in grid.minors(down)
        ]
        for across, down in grid.AXES
    }
    releases = {library: " ".join(release.version for release in grid.minors(library)) for library in grid.SINCE}
    return {"releases": releases, "grids": grids, "names": _by_name(missing)}


def write(data: dict[str, Any]) -> None:
    DATA.write_text(json.dumps(data, indent=1) + "\n")


def _by_name(missing: dict[str, Missing]) -> list[str]:
    """One line for each missing name, with the oldest and newest releases that are in a pair which misses it."""
    pairs: dict[tuple[str, str, tuple[str, str]], list[str]] = {}
    for pair, names in missing.items():
        for name, use in names.items():
            pairs.setdefault((name, use.split()[0], grid.axis_of(pair)), []).append(pair)
    lines = []
    for (name, moment, axis), found in sorted(pairs.items()):
        sides = [sorted(Version(grid.pair_named(pair)[side].version) for pair in found) for side in (0, 1)]
        spans = ", ".join(f"{library} {side[0]} to {side[-1]}" for library, side in zip(axis, sides))
        lines.append(
            f"{name}: at {moment}, {len(found)} pairs within {spans}, first in {missing[found[0]][name].split()[1]}"
        )
    return lines
