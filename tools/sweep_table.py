"""Keeps the sweep's results in docs/sweep.json, and generates docs/sweep.md from them."""

from __future__ import annotations

import itertools
import json
from typing import Any

from packaging.version import Version

from tools.stacks import ROOT

DATA, PAGE = ROOT / "docs" / "sweep.json", ROOT / "docs" / "sweep.md"
SIDES = ("without", "with")
INTRODUCTION = """# Sweep

`python -m tools.sweep` lays each release over one of the [pinned stacks](proof.md#the-matrix), runs the scenarios of
[`compatshim check`](commands.md) in which that library has a part, and generates this page. Every release that is named
was run, on CPUs. It takes the last patch release of each minor release, a few earlier ones that differ, and for
DeepSpeed every release. Give it pins such as `'deepspeed==0.18.*'` for a part, or `--new` for what has no result yet.
`--bisect` runs every third release, and the others only between two that differ.

A figure is the size of the weights' change over the right one's, with three micro-batches to a step. Where it is near
1, the direction is wrong. A row shows the faults of the whole stack, so some belong to another of its libraries.
"""

Results = dict[str, dict[str, dict[str, Any]]]  # by library and release


def read() -> Results:
    data: Results = json.loads(DATA.read_text()) if DATA.exists() else {}
    return data


def write(data: Results) -> None:
    ordered = {name: {key: rows[key] for key in sorted(rows, key=Version)} for name, rows in data.items() if rows}
    blocks = [
        f' "{name}": {{\n' + ",\n".join(f'  "{key}": {json.dumps(row)}' for key, row in rows.items()) + "\n }"
        for name, rows in ordered.items()
    ]
    DATA.write_text("{\n" + ",\n".join(blocks) + "\n}\n")
    PAGE.write_text(render(ordered))


def render(data: Results) -> str:
    lines = [
        INTRODUCTION,
        "| Library | Releases | Right without compatshim | Right with it |",
        "| --- | --- | --- | --- |",
    ]
    for name, rows in data.items():
        right = [sum(not row[side] for row in rows.values()) for side in SIDES]
        lines.append(f"| {name} | {len(rows)} | {right[0]} | {right[1]} |")
    for name, rows in data.items():
        lines += ["", f"## {name}", "", "| Releases | Stack | Scenarios | Without compatshim | With compatshim |"]
        lines.append("| --- | --- | --- | --- | --- |")
        for row, alike in itertools.groupby(rows, key=rows.__getitem__):
            verdicts = " | ".join(verdict(row[side]) for side in SIDES)
            lines.append(f"| {', '.join(alike)} | {row['stack']} | {row['scenarios']} | {verdicts} |")
    return "\n".join(lines) + "\n"


def verdict(wrong: dict[str, float | None]) -> str:
    faults = [f"{name}: {'crash' if ratio is None else f'{ratio:.2f}'}" for name, ratio in wrong.items()]
    return "<br>".join(["**wrong**", *faults]) if faults else "right"


if __name__ == "__main__":
    write(read())
