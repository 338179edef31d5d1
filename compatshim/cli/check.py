"""`compatshim check`: does this stack train and resume correctly, without compatshim and with it?"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from typing import TYPE_CHECKING

from compatshim.cli.output import AddParser, CommandError, table

if TYPE_CHECKING:
    from compatshim.proof.checking import Row
    from compatshim.proof.measurement import Measurement

PASSED_ON = ("COMPATSHIM_ENABLE", "COMPATSHIM_DISABLE")
TIMEOUT = 900


def register(add_parser: AddParser) -> None:
    parser = add_parser("check", help="measure whether this stack trains and resumes correctly")
    parser.add_argument("words", nargs="*", metavar="WORD", help="only scenarios whose name holds one, such as ZeRO")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("-v", "--verbose", action="store_true", help="show the end of the runs' output")
    parser.set_defaults(handler=check)


def check(options: argparse.Namespace) -> int:
    import compatshim
    from compatshim.proof import checking, promises

    for word in options.words:
        if not promises.chosen([f"*{word}*"]):
            raise CommandError(f"no scenario's name holds '{word}'; try update, resume, DDP or ZeRO", status=2)
    print(f"Training tiny models on {options.device}, without compatshim and with it", file=sys.stderr, flush=True)
    variables = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    try:
        rows, output = checking.check([f"*{w}*" for w in options.words or [""]], options.device, variables, TIMEOUT)
    except checking.NoDevice as error:
        raise CommandError(str(error)) from None
    ran = [row for row in rows if row.sides]
    if not ran:
        raise CommandError(f"nothing can be checked: {rows[0].not_run}")
    if options.verbose:
        print(output, file=sys.stderr)
    if options.json:
        libraries = compatshim.status()["libraries"]
        print(
            json.dumps({"device": options.device, "libraries": libraries, "results": list(map(_data, rows))}, indent=2)
        )
    else:
        print(_text(rows, ran))
    return int(not all(row.sides["with"].right for row in ran))


def _data(row: Row) -> dict[str, object]:
    sides = {side: {"right": measured.right, **dataclasses.asdict(measured)} for side, measured in row.sides.items()}
    return {"name": row.name, "not_run": row.not_run, **sides}


def _text(rows: list[Row], ran: list[Row]) -> str:
    cells = [(row.name, _cell(row.sides["without"]), _cell(row.sides["with"])) for row in ran]
    right = {side: sum(row.sides[side].right for row in ran) for side in ("without", "with")}
    lines = [table([("SCENARIO", "WITHOUT COMPATSHIM", "WITH COMPATSHIM"), *cells]), ""]
    lines.append("The ratio is the size of the weights' change over that of a plain loop or an uninterrupted run.")
    lines.append(
        f"Of {len(ran)} scenarios, {right['without']} are right without compatshim and {right['with']} with it."
    )
    reasons = [row.not_run for row in rows if row.not_run]
    lines += [f"{reasons.count(reason)} not run: {reason}." for reason in dict.fromkeys(reasons)]
    lines += [f"Still wrong: {row.name}: {row.sides['with'].fault}" for row in ran if not row.sides["with"].right]
    return "\n".join(lines)


def _cell(measured: Measurement) -> str:
    if measured.ratio is None:
        return "CRASH"
    if measured.right:
        return f"ok    {measured.ratio:.2f}x"
    return f"WRONG {measured.ratio:.2f}x, {measured.error:.1%} off"
