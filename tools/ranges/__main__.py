"""Runs each reproducer at the ends of its range and on the newest releases, and says which ranges should move."""

from __future__ import annotations

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from compatshim import catalog, settings
from tools import matrix, stacks
from tools.ranges import edges, record
from tools.ranges.edges import Edge

LOGS = stacks.HOME / "ranges"


def run(group: list[Edge], jobs: int) -> dict[Edge, dict[str, str]]:
    """The edges share an environment."""
    stack, chosen = group[0].stack, [*group[0].release.split(), *group[0].beside]
    pins = edges.pins_over_the_stack(stack, chosen) if stack else None
    if pins is None:
        why = "the libraries' requirements clash" if stack else "the reproducer needs other releases"
        return {edge: {"verdict": "not run", "note": why} for edge in group}
    ids = [edge.patch_id for edge in group]
    results = matrix.Entry(stack, tuple(pins), ()).compatshim("verify", f"-j{jobs}", *ids)["results"]
    rows = {row["id"]: row for row in results}
    LOGS.mkdir(exist_ok=True)
    for edge in group:
        (LOGS / f"{edge.patch_id} {edge.role}.txt").write_text(" ".join([stack, *pins, rows[edge.patch_id]["output"]]))
    on = " ".join([stack, *group[0].beside])
    return {edge: {"on": on, **record.kept(rows[edge.patch_id])} for edge in group}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.ranges", description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="ID", help="only these patches")
    parser.add_argument("--edges", default="*", metavar="PATTERN", help="only these, such as 'newest*' or '*peft==*'")
    parser.add_argument("--again", action="store_true", help="also run the edges that hold on record")
    parser.add_argument("-j", "--jobs", type=int, default=2, help="reproducers at a time")
    options = parser.parse_args()
    patches = catalog.declarations()
    if not any(settings.matches(patch_id, options.patterns or ["*"]) for patch_id in patches):
        parser.error(f"no patch matches {' '.join(options.patterns)}")
    every = [edge for item in patches.items() for edge in (*edges.of_range(*item), edges.on_the_newest(*item))]
    data = record.keep_only(every)
    groups: dict[object, list[Edge]] = {}
    for edge in every:
        asked_for = settings.matches(edge.patch_id, options.patterns or ["*"]) and settings.matches(
            edge.name, [options.edges]
        )
        if asked_for and (options.again or record.finding(edge.name, data[edge.patch_id][edge.name]) != record.HOLDS):
            groups.setdefault((edge.stack, edge.release, edge.beside), []).append(edge)
    jobs_in_each = options.jobs if len(groups) == 1 else 1  # as with the newest releases alone
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda group: record.add(run(group, jobs_in_each)), groups.values()))
    moves = record.write_page()
    print("\n".join(moves) or "No range should move.")
    return int(bool(moves))


if __name__ == "__main__":
    sys.exit(main())
