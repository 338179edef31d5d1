"""Sweeps pairs of releases, and writes docs/pairs.json and its picture."""

from __future__ import annotations

import argparse
import json
import sys
from fnmatch import fnmatchcase
from typing import Any

from compatshim.versions import satisfies
from tools.pairs import choice, environment, grid, page, record, smoke, static

SIDES = {"without": False, "with": True}


def good_pair_for(name: str) -> str:
    """A pair that passes without compatshim, and whose losses this one must have."""
    other = grid.pair_named(name)[1]
    if other.library == "trl":
        return "transformers==4.33.2 trl==0.7.4"
    if other.library != "deepspeed":
        return "transformers==4.45.2 accelerate==1.1.1"
    if satisfies(other.version, "<0.13"):  # these step the optimizer once as they start, which shifts Adam's count
        return "transformers==4.36.2 deepspeed==0.12.6"
    return "transformers==4.45.2 deepspeed==0.15.4"


def losses_of_good_pair(name: str) -> smoke.Losses:
    outcome = smoke.run(grid.pair_named(name), shim=False)
    if not outcome.passed:
        sys.exit(f"{outcome.output}\nthe good pair {name} fails: {outcome.headline}")
    return {kind: [round(loss, 4) for loss in losses] for kind, losses in smoke.losses(outcome).items()}


def smoke_run(name: str, side: str, right: smoke.Losses) -> dict[str, str]:
    outcome = smoke.run(grid.pair_named(name), shim=SIDES[side])
    logs = environment.HOME / "logs"
    logs.mkdir(exist_ok=True)
    (logs / f"{name} {side}.txt").write_text(outcome.output)
    verdict = smoke.judge(outcome, right)
    print(name, side, *verdict.values(), flush=True)
    return verdict


def is_due(known: dict[str, str] | None, side: str, again: bool) -> bool:
    return again or known is None or (side == "with" and known["result"] in ("fails", "wrong"))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.pairs", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="*", help="smoke-run only these pairs, such as '*trl==0.*'")
    parser.add_argument("--static", action="store_true", help="first do the static pass, and choose the pairs again")
    parser.add_argument("--again", action="store_true", help="also run what has a good result on record")
    parser.add_argument("--side", choices=SIDES, help="only without compatshim, or only with it")
    options = parser.parse_args()
    data: dict[str, Any] = json.loads(record.DATA.read_text()) if record.DATA.exists() else {"smoke": {}}
    if options.static or "grids" not in data:
        missing = static.run()
        runs = {name: {**data["smoke"].get(name, {}), "why": why} for name, why in choice.chosen(missing).items()}
        data = {"good": data.get("good", {}), "smoke": runs, **record.of_static_pass(missing)}
        record.write(data)
    names = [name for name in data["smoke"] if fnmatchcase(name, options.pattern)]
    if not names:
        parser.error(f"no pair of the sweep matches '{options.pattern}'")
    for name in names:
        for side in [options.side] if options.side else SIDES:
            if is_due(data["smoke"][name].get(side), side, options.again):
                good = good_pair_for(name)
                data["good"][good] = data["good"].get(good) or losses_of_good_pair(good)
                data["smoke"][name][side] = smoke_run(name, side, data["good"][good])
                record.write(data)
    page.main()
    unanswered = [name for name, runs in data["smoke"].items() if is_due(runs.get("with"), "with", again=False)]
    print(f"{len(unanswered)} of {len(data['smoke'])} pairs neither train with compatshim nor get the guard.")
    return int(bool(unanswered))


if __name__ == "__main__":
    sys.exit(main())
