"""Keeps the edges' verdicts in docs/ranges.json, and generates the tables of docs/ranges.md from it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tools.markdown import filled, table
from tools.ranges.edges import INSIDE, Edge
from tools.stacks import ROOT

DATA, PAGE = ROOT / "docs" / "ranges.json", ROOT / "docs" / "ranges.md"
HOLDS, UNDECIDED, NOT_RUN = "holds", "undecided", "not run"
SHRINK, GROW, MEND = "should shrink", "should grow", "the patch fails"
WHEN_INSIDE = {"proven": HOLDS, "not needed": SHRINK, "broken": MEND, "harmful": MEND, "inconclusive": UNDECIDED}
WHEN_OUTSIDE = {"not needed": HOLDS, "broken": GROW, "inconclusive": UNDECIDED}
NOISE = re.compile(r"^.*?(in another way|it fails|\)): | \(/.*|/\S*/|\x1b\[\d+m")

Data = dict[str, dict[str, dict[str, str]]]


def finding(edge_name: str, run: dict[str, str]) -> str:
    findings = WHEN_INSIDE if edge_name.startswith(INSIDE) else WHEN_OUTSIDE
    return findings.get(run.get("verdict", ""), NOT_RUN)


def kept(row: dict[str, Any]) -> dict[str, str]:
    note = "" if row["verdict"] in ("proven", "not needed") else NOISE.sub("", row["note"])[:140].strip()
    return {"verdict": row["verdict"], **({"note": note} if note else {})}


def keep_only(edges: list[Edge]) -> Data:
    """Drop the runs that a moved range or a new release has outdated."""
    with _editing() as data:
        known = dict(data)
        data.clear()
        for edge in edges:
            data.setdefault(edge.patch_id, {})[edge.name] = known.get(edge.patch_id, {}).get(edge.name, {})
    return data


def add(runs: dict[Edge, dict[str, str]]) -> None:
    with _editing() as data:
        for edge, run in runs.items():
            data[edge.patch_id][edge.name] = run
            print(f"{edge.patch_id}, {edge.name}: {finding(edge.name, run)} {run.get('note', '')}", flush=True)


def moves(data: Data) -> list[str]:
    found = ((patch_id, name, finding(name, run)) for patch_id, name, run in _rows(data))
    return [f"{patch_id}: {what} ({name})" for patch_id, name, what in found if what in (SHRINK, GROW, MEND)]


def render(data: Data) -> str:
    counts = Counter((name.partition(":")[0], finding(name, run)) for _, name, run in _rows(data))
    findings = [what for what in (HOLDS, SHRINK, GROW, MEND, UNDECIDED, NOT_RUN) if any(what in key for key in counts)]
    roles = ("last good", "first bad", "last bad", "first good", "newest, in range", "newest, out of range")
    figures = ([role, *(str(counts[role, what]) for what in findings)] for role in roles)
    others = (
        [f"`{patch_id}`", name.partition(":")[0] if name.startswith("newest") else name, finding(name, run), _code(run)]
        for patch_id, name, run in _rows(data)
        if finding(name, run) not in (HOLDS, NOT_RUN)
    )
    tables = {
        "figures": table(["Edge", *map(str.capitalize, findings)], figures),
        "others": table(["Patch", "Edge", "Finding", "The reproducer's error"], others),
    }
    return filled(PAGE, tables)


def write_page() -> list[str]:
    data = json.loads(DATA.read_text())
    PAGE.write_text(render(data), encoding="utf-8")
    return moves(data)


def _code(run: dict[str, str]) -> str:
    return "`` {} ``".format(run["note"].replace("|", r"\|")) if "note" in run else ""


def _rows(data: Data) -> Iterator[tuple[str, str, dict[str, str]]]:
    return ((patch_id, name, run) for patch_id, runs in data.items() for name, run in runs.items())


@contextlib.contextmanager
def _editing() -> Iterator[Data]:
    with DATA.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        data = json.load(file)
        yield data
        file.seek(0)
        file.write(json.dumps(data, indent=1) + "\n")
        file.truncate()
