"""Runs the scenarios of the two promises in fresh processes, and gathers what each rank measured."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compatshim.proof import promises
from compatshim.proof.launch import Job, Outcome, launch
from compatshim.proof.measurement import Measurement

SIDES = ("without", "with")


class NoDevice(Exception):
    pass


@dataclass(frozen=True)
class Row:
    name: str
    sides: dict[str, Measurement]  # empty if the scenario can't run here
    not_run: str = ""


def check(patterns: list[str], device: str, variables: dict[str, str], timeout: float) -> tuple[list[Row], str]:
    """The rows, and the processes' output. `variables` are the user's choice of patches."""
    scenarios = promises.chosen(patterns)
    with tempfile.TemporaryDirectory(prefix="compatshim-") as results:

        def run(sides: Sequence[str]) -> Outcome:
            order = json.dumps({"patterns": patterns, "sides": sides, "results": results})
            switch = "off" if "without" in sides else "on"
            job = Job(f"{promises.__name__}:run_groups", device)
            return launch(job, {**variables, promises.ORDER: order, "COMPATSHIM": switch}, timeout)

        if all(scenario.refusal for scenario in scenarios):
            return [Row(s.name, {}, s.refusal.reason) for s in scenarios if s.refusal], ""
        outcomes = dict.fromkeys(SIDES, run(SIDES))
        if outcomes["with"].not_run:
            raise NoDevice(outcomes["with"].error)
        if not Path(results, "imported").exists():  # the libraries may import only with compatshim
            outcomes["with"] = run(["with"])
        lines = [json.loads(line) for path in Path(results).glob("*.jsonl") for line in path.read_text().splitlines()]
    rows = []
    for scenario in scenarios:
        if scenario.refusal:
            rows.append(Row(scenario.name, {}, scenario.refusal.reason))
        else:
            rows.append(Row(scenario.name, {side: _worst(scenario, side, lines, outcomes[side]) for side in SIDES}))
    return rows, outcomes["with"].output


def _worst(scenario: promises.Scenario, side: str, lines: list[dict[str, Any]], outcome: Outcome) -> Measurement:
    own = [line for line in lines if (line["name"], line["side"]) == (scenario.name, side)]
    found = [Measurement(line["ratio"], line["error"], line["fault"]) for line in own]
    if len(found) < max(promises.GROUPS[scenario.group], 1) and all(measured.right for measured in found):
        return Measurement(fault="a process ended before it" if outcome.passed else outcome.headline)
    return max(found, key=lambda measured: (not measured.right, measured.error is None, measured.error or 0))
