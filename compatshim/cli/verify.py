"""`compatshim verify`: run reproducers with their patch off, then on."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from collections import Counter

from compatshim.cli.output import AddParser, CommandError, table


def register(add_parser: AddParser) -> None:
    parser = add_parser("verify", help="prove the patches on this machine")
    parser.add_argument("ids", nargs="*", metavar="ID", help="ids or patterns; default: every patch in range here")
    parser.add_argument("--all", action="store_true", help="also run the patches that are out of range")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("-j", "--jobs", type=_positive, default=_default_jobs(), help="reproducers at a time")
    parser.add_argument("--timeout", type=_positive, default=300, metavar="SECONDS", help="for each run")
    parser.add_argument("-v", "--verbose", action="store_true", help="show the output of the runs behind a bad verdict")
    parser.set_defaults(handler=verify)


def verify(options: argparse.Namespace) -> int:
    import compatshim
    from compatshim.proof import verdicts

    chosen = _choose(options.ids, everything=options.all)
    results = []
    if chosen:
        _progress(f"Verifying {len(chosen)} on {options.device}, {options.jobs} at a time")
    for result in verdicts.prove_all(chosen, options.device, options.jobs, options.timeout):
        results.append(result)
        _progress(f"[{len(results)}/{len(chosen)}] {result.id}: {result.verdict} ({result.seconds:.0f} s)")
        if options.verbose and result.output:
            _progress(result.output)
    results.sort(key=lambda result: result.id)
    if options.json:
        rows = [dataclasses.asdict(result) for result in results]
        libraries = compatshim.status()["libraries"]
        print(json.dumps({"device": options.device, "libraries": libraries, "results": rows}, indent=2))
    elif results:
        print(table([("PATCH", "VERDICT", "NOTE"), *((result.id, result.verdict, result.note) for result in results)]))
        counts = Counter(result.verdict for result in results)
        print("\n" + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    else:
        print("No patch applies here, so there is nothing to verify. `compatshim report` says why.")
    return int(any(result.verdict in verdicts.BAD for result in results))


def _choose(patterns: list[str], *, everything: bool) -> list[str]:
    from compatshim import catalog, settings, versions

    known = list(catalog.files())
    for pattern in patterns:
        if not any(settings.matches(patch_id, [pattern]) for patch_id in known):
            raise CommandError(settings.unknown_id(pattern, known), status=2)
    if patterns:
        return [patch_id for patch_id in known if settings.matches(patch_id, patterns)]
    return [name for name, patch in catalog.declarations().items() if everything or not versions.refusal(patch.when)]


def _progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 4)  # each job holds two copies of torch


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)
