"""Draws docs/pairs.svg from docs/pairs.json: each grid of releases, without compatshim and with it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from compatshim import conflicts, versions
from tools.pairs.record import MISSING, REFUSED, WHOLE

CELL, MARGIN, PANEL, HEAD, FOOT = 8, 56, 500, 26, 34
GUARDED = "g"
SHADES = {
    WHOLE: ("#e6e9ed", "pip accepts the pair"),
    MISSING: ("#f6c3bd", "a file imports a name that is missing"),
    GUARDED: ("#fbdf9d", "the guard's range"),
}
# Each differs in shape as well as colour.
MARKS = {
    "trains": ('<circle r="3.4" fill="#11803b"/>', "trains to the right losses"),
    "fails": ('<path d="M-3-3l6 6m0-6l-6 6" stroke="#c4161c" stroke-width="2"/>', "fails"),
    "wrong": ('<path d="M0-4.5l4.5 4.5l-4.5 4.5l-4.5-4.5z" fill="#7a2fc0"/>', "trains to wrong losses"),
    "guarded": ('<path d="M0-4l4.2 7.5h-8.4z" fill="#9a5b00"/>', "gets the guard"),
}


@dataclass(frozen=True)
class Grid:
    across: list[str]  # pins
    down: list[str]
    rows: list[str]


def draw(data: dict[str, Any]) -> str:
    parts, top = list(_legend()), 76
    for grid in _grids(data):
        for left, side in ((MARGIN, "without"), (MARGIN + PANEL, "with")):
            parts += [f'<g transform="translate({left} {top + HEAD})">', *_panel(grid, side, data["smoke"]), "</g>"]
        top += HEAD + CELL * len(grid.down) + FOOT
    shapes = "".join(f'<g id="{result}">{shape}</g>' for result, (shape, _) in MARKS.items())
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * PANEL + 20} {top}" font-family="sans-serif" '
            'font-size="10" fill="#24292f">',
            f'<defs>{shapes}</defs><rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _grids(data: dict[str, Any]) -> Iterator[Grid]:
    for axis, rows in data["grids"].items():
        across, down = ([f"{name}=={v}" for v in data["releases"][name].split()] for name in axis.split())
        yield Grid(across, down, rows) if len(across) >= len(down) else Grid(down, across, [*map("".join, zip(*rows))])


def _legend() -> Iterator[str]:
    for index, (colour, meaning) in enumerate(SHADES.values()):
        left = MARGIN + 240 * index
        yield f'<rect x="{left}" y="16" width="12" height="12" fill="{colour}"/>'
        yield f'<text x="{left + 18}" y="26" font-size="11">{meaning}</text>'
    for index, (result, (_, meaning)) in enumerate(MARKS.items()):
        left = MARGIN + 240 * index
        yield f'<use href="#{result}" x="{left + 6}" y="46"/>'
        yield f'<text x="{left + 18}" y="50" font-size="11">smoke run: {meaning}</text>'


def _panel(grid: Grid, side: str, smoke: dict[str, Any]) -> Iterator[str]:
    across, down = (pins[0].partition("==")[0] for pins in (grid.across, grid.down))
    title = f'<tspan font-weight="bold">{side} compatshim:</tspan> {across} across, {down} down'
    yield f'<text y="-8" font-size="12">{title}</text>'
    bottom = len(grid.down) * CELL + 12
    for y, (pin, row) in enumerate(zip(grid.down, grid.rows)):
        cells = row if side == "without" else [_with(cell, other, pin) for other, cell in zip(grid.across, row)]
        x = 0
        for cell, run in itertools.groupby(cells):
            width = len(list(run)) * CELL
            if cell != REFUSED:
                yield f'<rect x="{x}" y="{y * CELL}" width="{width}" height="{CELL - 1}" fill="{SHADES[cell][0]}"/>'
            x += width
    for y in range(0, len(grid.down), 3):
        yield f'<text x="-5" y="{y * CELL + 7}" text-anchor="end">{_minor(grid.down[y])}</text>'
    for x in range(0, len(grid.across), 4):
        yield f'<text x="{x * CELL + 4}" y="{bottom}" text-anchor="middle">{_minor(grid.across[x])}</text>'
    for name, runs in smoke.items():
        for first, second in itertools.permutations(name.split()):
            if first in grid.across and second in grid.down and side in runs:
                x, y = grid.across.index(first) * CELL + 4, grid.down.index(second) * CELL + 3
                yield f'<use href="#{runs[side]["result"]}" x="{x}" y="{y}"><title>{name}</title></use>'


def _with(cell: str, *pins: str) -> str:
    """The static pass can't see what compatshim supplies, so only the smoke runs and the guard are shown."""
    if cell == REFUSED:
        return cell
    installed = dict(pin.split("==") for pin in pins)

    def holds(requirement: str) -> bool:
        library, specifier = versions.split(requirement)
        return library in installed and versions.satisfies(installed[library], specifier)

    return GUARDED if any(holds(row.user) and holds(row.used) for row in conflicts.CONFLICTS) else WHOLE


def _minor(pin: str) -> str:
    return pin.partition("==")[2].rpartition(".")[0]
