"""The smoke run of one pair, in fresh processes, without compatshim or with it."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from compatshim.proof.launch import Job, Outcome, launch
from tools import stacks
from tools.pairs import environment
from tools.pairs.grid import Pair

KINDS = {"trl": ("sft", "dpo"), "deepspeed": ("zero2", "zero3")}
GUARD = re.compile(r"compatshim: (.* don't work together.*pip install .*)")
PATHS_AND_COLOURS = re.compile(r" \(/.*?\)|/\S*/|\x1b\[\d+m")
TOLERANCE = 2e-3
TIMEOUT = 300

Losses = dict[str, list[float]]


def run(pair: Pair, *, shim: bool) -> Outcome:
    path = environment.search_path(environment.pins(pair))
    variables = {
        "PYTHONPATH": os.pathsep.join([path, str(stacks.ROOT)]),
        "COMPATSHIM": "on" if shim else "off",
        "SMOKE_KINDS": " ".join(KINDS.get(pair[1].library, ("trainer",))),
    }
    job = Job(f"{__name__}:print_losses")
    if pair[1].library == "deepspeed":
        job = Job(job.target, ranks=2, harness="deepspeed", preload=("transformers.trainer", "peft"))
    return launch(job, variables, TIMEOUT, python=str(environment.python()))


def print_losses(device: str, folder: Path) -> None:
    from compatshim.proof import workloads

    found = {kind: workloads.run(kind, device, folder) for kind in os.environ["SMOKE_KINDS"].split()}
    print(f"losses: {json.dumps(found)}", flush=True)


def losses(outcome: Outcome) -> Losses:
    found = re.search(r"losses: (\{.*?\})", outcome.output)
    return json.loads(found[1]) if found else {}


def judge(outcome: Outcome, right: Losses) -> dict[str, str]:
    """The pair `trains` to a good pair's losses, is `wrong`, `fails`, or fails and is `guarded`."""
    if not outcome.passed or not losses(outcome):
        guard = GUARD.search(outcome.output)
        causes = (line for line in outcome.error.splitlines() if line and "Failed to import" not in line)
        error = PATHS_AND_COLOURS.sub("", next(causes, "no message"))[:160].strip()
        return {"result": "guarded", "note": guard[1]} if guard else {"result": "fails", "note": error}
    for kind, found in losses(outcome).items():
        if len(found) != len(right[kind]) or not all(abs(a - b) < TOLERANCE for a, b in zip(found, right[kind])):
            return {"result": "wrong", "note": f"the {kind} losses are {[round(loss, 4) for loss in found]}"}
    return {"result": "trains"}
