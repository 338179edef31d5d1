"""Verifies the patches on the pinned stacks, and writes docs/matrix.json and the patch table.

Usage: python -m tools.matrix [NAME...]   With names, the other stacks' results are kept.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from compatshim import catalog
from compatshim.proof.verdicts import BAD
from tools import patch_table, stacks


@dataclass(frozen=True)
class Entry:
    stack: str
    pins: tuple[str, ...] = ()  # installed over the stack's own
    only: tuple[str, ...] = ()  # by default, every patch that is in range

    @property
    def name(self) -> str:
        return " ".join([self.stack, *self.pins[:1]])


ENTRIES = (
    Entry("2023"),
    Entry("2024"),
    Entry("2024", ("accelerate==0.34.0",), ("accelerate.deepspeed_config", "trl.*")),
    Entry("2025"),
    Entry("2026"),
)


def run(entry: Entry) -> tuple[dict[str, Any], bool]:
    """The stack's verdicts, and whether the contract suite passes on it."""
    python = stacks.stack(entry.stack)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(str(stacks.overlay(pin)) for pin in entry.pins)}
    verify = [str(python), "-m", "compatshim", "verify", "--json", "--verbose", *entry.only]
    verified = json.loads(subprocess.run(verify, env=environment, stdout=subprocess.PIPE).stdout)
    results = {row["id"]: {key: row[key] for key in ("verdict", "note") if row[key]} for row in verified["results"]}
    contract = [str(python), "-m", "pytest", "-qq", "-rfE", "tests/test_contract.py"]
    holds = bool(entry.pins) or subprocess.run(contract, env=environment, cwd=stacks.ROOT).returncode == 0
    return {"device": verified["device"], "libraries": verified["libraries"], "results": results}, holds


def shortfalls(data: dict[str, Any]) -> list[str]:
    rows = [(name, patch_id, row) for name, stack in data.items() for patch_id, row in stack["results"].items()]
    proven = {patch_id for _, patch_id, row in rows if row["verdict"] == "proven"}
    bad = [
        f"{patch_id} is {row['verdict']} on {name}: {row['note']}"
        for name, patch_id, row in rows
        if row["verdict"] in BAD
    ]
    return bad + [f"{patch_id} is proven on no stack" for patch_id in catalog.files() if patch_id not in proven]


def main(names: list[str]) -> int:
    known = [entry.name for entry in ENTRIES]
    if unknown := set(names) - set(known):
        sys.exit(f"no matrix entry is named {min(unknown)}; there are: {', '.join(known)}")
    data, problems = json.loads(patch_table.DATA.read_text()) if names else {}, []
    for entry in ENTRIES:
        if not names or entry.name in names:
            print(f"== {entry.name}", flush=True)
            data[entry.name], contract_holds = run(entry)
            if not contract_holds:
                problems.append(f"the contract suite fails on {entry.name}")
    data = {name: data[name] for name in known if name in data}
    patch_table.DATA.write_text(json.dumps(data, indent=1) + "\n")
    patch_table.main()
    problems += shortfalls(data)
    print("\n".join(problems) or f"Each of the {len(catalog.files())} patches is proven on a stack that has its fault.")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
