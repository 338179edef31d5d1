"""Runs `compatshim check` on each release of transformers, accelerate and DeepSpeed, and writes docs/sweep.md."""

from __future__ import annotations

import argparse
import functools
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from compatshim import settings
from tools import releases, stacks, sweep_table


@dataclass(frozen=True)
class Library:
    stacks: dict[str, str]  # the stack to lay a release over, by the first release that takes it
    words: tuple[str, ...]  # the scenarios in which the library has a part
    every_patch_release: bool = False
    also: tuple[str, ...] = ()  # patch releases that differ from the last of their minor release


LIBRARIES = {
    "transformers": Library(
        {"4.33": "2023", "4.40": "2024", "4.52": "2025", "5.13": "2026"},
        ("1 process", "DDP", "causal loss, ZeRO-2", "classification, ZeRO-2", "epochs, ZeRO-2", "Trainer, ZeRO-2"),
        also=("4.46.1", "4.46.2", "4.47.0", "4.48.0"),
    ),
    "accelerate": Library(
        {"0.21": "2023", "0.34": "2024", "1.3": "2025"},
        ("Accelerate loop", "resume: Trainer", "causal loss, 1", "classification, DDP", "uneven epochs"),
    ),
    "deepspeed": Library(
        {"0.15": "2025"},
        ("DeepSpeed loop", "Accelerate loop, ZeRO", "causal loss, ZeRO-2", "LoRA, ZeRO"),
        every_patch_release=True,
    ),
}
STRIDE = 3
KEPT = {"transformers==4.34.1": ("huggingface",)}  # its tokenizers asks for a hub that accelerate can't use


def releases_of(name: str) -> list[Version]:
    library = LIBRARIES[name]
    first = min(library.stacks, key=Version)
    if library.every_patch_release:
        return [version for version in releases.published(name) if version >= Version(first)]
    return sorted({*releases.minors(name, first), *map(Version, library.also)})


def check(name: str, version: Version) -> dict[str, Any]:
    library = LIBRARIES[name]
    stack = library.stacks[max((first for first in library.stacks if Version(first) <= version), key=Version)]
    command = [str(stacks.stack(stack)), "-m", "compatshim", "check", "--json", *library.words]
    kept = [pin for pin in stacks.pins_of(stack) if pin.startswith(KEPT.get(f"{name}=={version}", ()))]
    variables = stacks.environment(releases.with_companions(stack, [f"{name}=={version}", *kept]))
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if not done.stdout:
        raise SystemExit(f"compatshim check gave no result on {name} {version}:\n{done.stderr}")
    rows = [row for row in json.loads(done.stdout)["results"] if not row["not_run"]]
    wrong = {
        side: {row["name"]: cell(row[side]) for row in rows if not row[side]["right"]} for side in sweep_table.SIDES
    }
    for row in rows:
        if not row["with"]["right"]:
            print(f"  {row['name']}: {row['with']['fault']}", flush=True)
    return {"stack": stack, "scenarios": len(rows), **wrong}


def cell(measured: dict[str, Any]) -> float | None:
    """The ratio, or None for a crash."""
    return None if measured["ratio"] is None else round(float(measured["ratio"]), 2)


def bisected(versions: list[Version], result_of: Callable[[Version], Any]) -> None:
    """Run every third release and the last, and those between two that differ."""
    marks = sorted({*range(0, len(versions), STRIDE), len(versions) - 1})
    spans = list(zip(marks, marks[1:] or marks))
    for low, high in spans:  # grows
        if result_of(versions[low]) != result_of(versions[high]) and high - low > 1:
            spans += [(low, (low + high) // 2), ((low + high) // 2, high)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PIN", help="only these releases, such as 'deepspeed==0.18.*'")
    parser.add_argument("--new", action="store_true", help="keep the results that are recorded")
    parser.add_argument("--bisect", action="store_true", help="skip a release between two that measure the same")
    options = parser.parse_args()
    data, done = sweep_table.read(), {}

    def result_of(name: str, version: Version) -> dict[str, Any]:
        recorded = data.setdefault(name, {})
        if (name, version) not in done and not (options.new and str(version) in recorded):
            result = recorded[str(version)] = check(name, version)
            wrong = f"{len(result['without'])} wrong without compatshim, {len(result['with'])} with it"
            print(f"{name} {version}: {wrong}", flush=True)
            sweep_table.write(data)
        done[name, version] = recorded[str(version)]
        return recorded[str(version)]

    for name in LIBRARIES:
        versions = [v for v in releases_of(name) if settings.matches(f"{name}=={v}", options.patterns or ["*"])]
        if versions and options.bisect:
            bisected(versions, functools.partial(result_of, name))
        else:
            for version in versions:
                result_of(name, version)
    if not done:
        parser.error(f"no release matches {' '.join(options.patterns)}")
    return int(any(result["with"] for result in done.values()))


if __name__ == "__main__":
    sys.exit(main())
