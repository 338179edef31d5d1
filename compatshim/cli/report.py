"""`compatshim report`: the installed versions, and each patch's state with the reason."""

from __future__ import annotations

import argparse
import json
import textwrap
from typing import Any

import compatshim
from compatshim.cli.output import WIDTH, AddParser, table

APPLYING = ("active", "late", "ready")
ORDER = (*APPLYING, "failed", "opt-in", "disabled", "unknown version", "off", "not needed", "not installed")


def register(add_parser: AddParser) -> None:
    parser = add_parser("report", help="show the installed versions and what each patch does here")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(handler=report)


def report(options: argparse.Namespace) -> int:
    status = compatshim.status()
    status["patches"].sort(key=lambda patch: ORDER.index(patch["state"]))
    print(json.dumps(status, indent=2) if options.json else render(status))
    return 0


def render(status: dict[str, Any]) -> str:
    libraries = [
        (name, version or (f"unknown: {status['problems'][name]}" if name in status["problems"] else "not installed"))
        for name, version in status["libraries"].items()
    ]
    newer = status["newer_than_tested"]
    libraries = [
        (name, f"{text}, newer than any tested ({newer[name]})" if name in newer else text) for name, text in libraries
    ]
    declared = ", ".join(f"{name} {version}" for name, version in status["written_for"].items())
    patches = [(patch["id"], patch["state"], _detail(patch)) for patch in status["patches"]]
    applying = sum(patch["state"] in APPLYING for patch in status["patches"])
    return "\n\n".join(
        [
            table([("LIBRARY", "VERSION"), *libraries]),
            *([f"The script is declared as written for {declared}."] if declared else []),
            table([("PATCH", "STATE", "WHAT OR WHY"), *patches]),
            *(_wrapped(conflict) for conflict in status["conflicts"]),
            f"{applying} of {len(patches)} patches apply here."
            + (" `compatshim verify` proves them on this machine." if applying else ""),
        ]
    )


def _wrapped(conflict: str) -> str:
    """The command stays on a line of its own, to be copied."""
    cause, _, command = conflict.partition(" Run: ")
    return f"{textwrap.fill(cause, WIDTH)}\nRun: {command}"


def _detail(patch: dict[str, Any]) -> str:
    if patch["state"] in APPLYING:
        return str(patch["summary"])
    if patch["state"] == "opt-in":
        return f"{patch['summary']} To use it, {patch['reason']}"
    return str(patch["reason"])
