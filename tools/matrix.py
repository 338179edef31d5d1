"""Proves the patches on the stacks of stacks/matrix.txt, and writes docs/matrix.json and the patch table."""

from __future__ import annotations

import argparse
import fcntl
import functools
import json
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from compatshim import catalog, settings
from compatshim.proof.verdicts import BAD
from tools import patch_table, stacks

ONLY_ADVISE = ("peft.merge_rounding", "transformers.label_count_guard")  # they warn, and never change a run


@dataclass(frozen=True)
class Entry:
    stack: str
    pins: tuple[str, ...]  # installed over the stack's own
    only: tuple[str, ...]

    @property
    def name(self) -> str:
        return " ".join([self.stack, *self.pins])

    def compatshim(self, *arguments: str) -> Any:
        command = [str(stacks.stack(self.stack)), "-m", "compatshim", *arguments, "--json"]
        return json.loads(subprocess.run(command, env=stacks.environment(self.pins), stdout=subprocess.PIPE).stdout)

    def contract_holds(self) -> bool:
        command = [str(stacks.stack(self.stack)), "-m", "pytest", "-qq", "-rfE", "tests/test_contract.py"]
        return bool(self.pins) or subprocess.run(command, cwd=stacks.ROOT).returncode == 0


@functools.cache
def entries() -> list[Entry]:
    patterns: dict[tuple[str, ...], list[str]] = {}
    for line in (stacks.ROOT / "stacks" / "matrix.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            versions, _, only = line.partition(":")
            patterns.setdefault(tuple(versions.split()), []).extend(only.split())
    return [Entry(stack, tuple(pins), tuple(only)) for (stack, *pins), only in patterns.items()]


def run(entry: Entry, wanted: list[str], jobs: list[str]) -> dict[str, Any]:
    """Verify those of `wanted` that the entry is there for and that are in range on it, and record the verdicts."""
    wanted = [patch_id for patch_id in wanted if settings.matches(patch_id, entry.only)]
    if not wanted:
        return {}
    print(f"== {entry.name}", flush=True)
    report = entry.compatshim("report")
    in_range = {row["id"] for row in report["patches"] if row["state"] not in ("not needed", "not installed")}
    chosen = [patch_id for patch_id in wanted if patch_id in in_range]
    rows = entry.compatshim("verify", "--verbose", *jobs, *chosen)["results"] if chosen else []
    for row in filter(lambda row: row["unexplained"], rows):
        print(f"`explain` doesn't know the error of {row['id']}: {row['unexplained']}", flush=True)
    results = {row["id"]: recorded(row) for row in rows}
    with patch_table.DATA.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        data = json.load(file)
        known = {**data.get(entry.name, {}).get("results", {}), **results}
        kept = {patch_id: known[patch_id] for patch_id in sorted(known.keys() & in_range)}
        data[entry.name] = {"device": "cpu", "libraries": report["libraries"], "results": kept}
        file.seek(0)
        file.write(json.dumps({e.name: data[e.name] for e in entries() if e.name in data}, indent=1) + "\n")
        file.truncate()
    return results


def recorded(row: dict[str, Any]) -> dict[str, Any]:
    unmarked = row["verdict"] == "proven" and not row["took_effect"] and row["id"] not in ONLY_ADVISE
    kept = {"verdict": row["verdict"], "note": row["note"], "unmarked": unmarked}
    return {key: value for key, value in kept.items() if value}


def shortfalls(results: dict[str, dict[str, Any]], wanted: list[str]) -> list[str]:
    rows = [(name, patch_id, row) for name, verdicts in results.items() for patch_id, row in verdicts.items()]
    proven = {patch_id for _, patch_id, row in rows if row["verdict"] == "proven"}
    bad = [
        f"{patch_id} is {row['verdict']} on {name}: {row['note']}"
        for name, patch_id, row in rows
        if row["verdict"] in BAD
    ]
    unmarked = [
        f"{patch_id} mends its reproducer on {name}, but is not marked as having taken effect"
        for name, patch_id, row in rows
        if row.get("unmarked")
    ]
    return bad + unmarked + [f"{patch_id} is proven on no stack" for patch_id in wanted if patch_id not in proven]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="ID", help="only these patches, and no contract suite")
    parser.add_argument("--everywhere", action="store_true", help="go on with a patch that is proven already")
    parser.add_argument("-j", "--jobs", help="reproducers at a time")
    options = parser.parse_args()
    wanted = [patch_id for patch_id in catalog.files() if settings.matches(patch_id, options.patterns or ["*"])]
    if not wanted:
        parser.error(f"no patch matches {' '.join(options.patterns)}")
    results, problems, unproven = {}, [], wanted
    for entry in entries():
        found = results[entry.name] = run(entry, unproven, ["--jobs", options.jobs] if options.jobs else [])
        if not options.everywhere:
            unproven = [patch_id for patch_id in unproven if found.get(patch_id, {}).get("verdict") != "proven"]
        if not options.patterns and not entry.contract_holds():
            problems.append(f"the contract suite fails on {entry.name}")
    patch_table.main()
    problems += shortfalls(results, wanted)
    print("\n".join(problems) or f"Each of the {len(wanted)} patches is proven on a stack that has its fault.")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
