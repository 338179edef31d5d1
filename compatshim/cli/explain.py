"""`compatshim explain`: describe a patch, or find the patches that answer the errors in a log."""

from __future__ import annotations

import argparse
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import compatshim
from compatshim.cli.output import WIDTH, AddParser, CommandError
from compatshim.cli.report import APPLYING

LOOKS_LIKE_AN_ID = re.compile(r"[a-z_]+\.(?!(log|txt|out|err)$)[a-z0-9_]+")


def register(add_parser: AddParser) -> None:
    parser = add_parser("explain", help="find the patches that answer the errors in a log, or describe a patch")
    parser.add_argument("what", metavar="LOG|-|ID", help="a job's output, - for standard input, or a patch's id")
    parser.set_defaults(handler=explain)


def explain(options: argparse.Namespace) -> int:
    patches = {patch["id"]: patch for patch in compatshim.status()["patches"]}
    if options.what in patches:
        print(describe(patches[options.what]))
        return 0
    by_error: dict[str, list[dict[str, Any]]] = {}
    for patch_id, message in read(options.what, list(patches)).items():
        by_error.setdefault(message, []).append(patches[patch_id])
    for message, answering in by_error.items():
        printable = "".join(
            character if character.isprintable() and character.isascii() else "?" for character in message
        )
        print(textwrap.shorten(printable, 2 * WIDTH), end="\n\n")
        for patch in sorted(answering, key=lambda patch: patch["state"] not in APPLYING):
            print(textwrap.indent(describe(patch), "  "), end="\n\n")
    if not by_error:
        print("No patch answers an error in this log. A fault that raises nothing shows in `compatshim check`.")
    return int(not by_error)


def read(name: str, ids: list[str]) -> dict[str, str]:
    from compatshim import logs, settings, signatures

    try:
        if name == "-":
            return signatures.answers(logs.errors(sys.stdin.buffer))
        with Path(name).open("rb") as log:
            if log.peek(2)[:2] == b"\x1f\x8b":
                raise CommandError(f"{name} is compressed; use `zcat {name} | compatshim explain -`", status=2)
            return signatures.answers(logs.errors(log))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and LOOKS_LIKE_AN_ID.fullmatch(name):
            raise CommandError(f"there is no such file, and {settings.unknown_id(name, ids)}", status=2) from None
        raise CommandError(f"can't read {name}: {error.strerror}", status=2) from None


def describe(patch: dict[str, Any]) -> str:
    from compatshim import catalog

    declared, state = catalog.declaration(catalog.files()[patch["id"]]), patch["state"]
    here = f"It applies ({patch['reason']}). Use `import compatshim` or `compatshim run -- COMMAND`."
    facts = {
        "Cause": " ".join(catalog.cause(patch["id"]).split()),
        "Range": ", ".join(declared.when),
        "Here": here if state in APPLYING else f"It doesn't apply: {state}; {patch['reason']}.",
        "Cost": declared.cost,
        "Permanent fix": declared.remedy,
        "Upstream": " ".join(declared.links),
    }
    lines = [f"{patch['id']}: {declared.summary}", *(f"  {label}: {text}" for label, text in facts.items() if text)]
    wrap = {"subsequent_indent": "    ", "break_long_words": False, "break_on_hyphens": False}
    return "\n".join(textwrap.fill(line, WIDTH - 2, **wrap) for line in lines)  # type: ignore[arg-type]
