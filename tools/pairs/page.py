"""Generates the picture and the figures of docs/pairs.md from docs/pairs.json."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Any

from compatshim.conflicts import CONFLICTS
from tools.markdown import filled, table
from tools.pairs import picture, record

PAGE, PICTURE = record.DATA.with_suffix(".md"), record.DATA.with_suffix(".svg")


def figures(data: dict[str, Any]) -> str:
    rows, total = [], Counter[str]()
    for axis, grid in data["grids"].items():
        runs = [run for name, run in data["smoke"].items() if re.sub(r"==\S+", "", name) == axis]
        cells = Counter("".join(grid))
        counts = Counter({"Accepted": cells[record.WHOLE] + cells[record.MISSING], "Run": len(runs)})
        counts["Miss a name"] = cells[record.MISSING]
        counts.update(f"{side} {run[side]['result']}" for run in runs for side in ("without", "with") if side in run)
        rows.append((axis.replace(" ", " and "), counts))
        total += counts
    columns = {
        **{name: name for name in ("Accepted", "Miss a name", "Run")},
        "without trains": "Train without compatshim",
        "with trains": "Train with it",
        "with guarded": "Get the guard",
    }
    lines = ([label, *(str(counts[key]) for key in columns)] for label, counts in [*rows, ("**All**", total)])
    shares = [f"{total[f'{side} trains'] / total['Run']:.1%}" for side in ("without", "with")]
    summary = f"Of the pairs that were run, {shares[0]} train without compatshim, and **{shares[1]}** with it.\n"
    return f"{summary}\n{table(['Pairs', *columns.values()], lines)}"


def guards() -> str:
    rows = ([f"`{c.user}` and `{c.used}`", c.cause[0].upper() + c.cause[1:], f"`{c.cure}`"] for c in CONFLICTS)
    return table(["Pair", "Cause", "Install"], rows)


def render(data: dict[str, Any]) -> str:
    return filled(PAGE, {"figures": figures(data), "guards": guards()})


def main() -> None:
    data = json.loads(record.DATA.read_text())
    PAGE.write_text(render(data), encoding="utf-8")
    PICTURE.write_text(picture.draw(data), encoding="utf-8")


if __name__ == "__main__":
    main()
