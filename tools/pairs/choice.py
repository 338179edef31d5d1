"""Which pairs get a smoke run. The rule looks at the static pass only, never at how a run ended."""

from __future__ import annotations

import hashlib
import itertools

from tools.pairs import environment, grid
from tools.pairs.static import Missing

SPREAD = 6  # pairs on each axis
TORCHES = ("2.1.2", "2.4.1", "2.6.0", "2.13.0", "2.16.0")  # each takes gigabytes
# Faults that users have reported, and that no missing name gives away.
REPORTED = (
    "transformers==4.33.3 accelerate==1.1.1",
    "transformers==4.46.3 accelerate==0.33.0",
    "transformers==4.57.6 accelerate==1.2.1",
    "transformers==4.46.3 trl==0.11.4",
    "transformers==5.27.1 trl==0.24.0",
    "transformers==4.44.2 deepspeed==0.15.4",
    "transformers==4.57.6 deepspeed==0.18.9",
    "accelerate==1.1.1 deepspeed==0.16.9",
    "torch==2.4.1 transformers==4.52.4",
)


def chosen(missing: dict[str, Missing]) -> dict[str, str]:
    """Why each pair is run, by its name."""
    runnable = [name for name in missing if not name.startswith("torch") or grid.pair_named(name)[0].version in TORCHES]
    reasons = dict.fromkeys(REPORTED, "reported")
    reasons.update(dict.fromkeys(_edges({name: missing[name] for name in runnable}), "edge"))
    for axis in grid.AXES:
        rest = [name for name in runnable if name not in reasons and grid.axis_of(name) == axis]
        shuffled = sorted(rest, key=lambda name: hashlib.sha256(name.encode()).digest())  # a new release moves few
        reasons.update(dict.fromkeys(itertools.islice(filter(_installs, shuffled), SPREAD), "spread"))
        by_gap = sorted((name for name in runnable if grid.axis_of(name) == axis), key=_gap)
        for farthest_first in (by_gap, by_gap[::-1]):
            reasons.setdefault(next(filter(_installs, farthest_first)), "corner")
    return {name: reasons[name] for name in missing if name in reasons}


def _edges(missing: dict[str, Missing]) -> list[str]:
    """For each name that an import misses, the pair that misses it whose releases are closest in age."""
    regions: dict[tuple[str, tuple[str, str]], list[str]] = {}
    for pair, names in missing.items():
        for name, use in names.items():
            if use.startswith("import"):
                regions.setdefault((name, grid.axis_of(pair)), []).append(pair)
    nearest = (
        next(filter(_installs, sorted(pairs, key=lambda pair: abs(_gap(pair)))), None) for pairs in regions.values()
    )
    return [pair for pair in nearest if pair]


def _installs(name: str) -> bool:
    return bool(environment.pins(grid.pair_named(name)))


def _gap(name: str) -> float:
    """How much newer the first release is than the second, as a share of their libraries' releases."""
    first, second = (
        grid.minors(release.library).index(release) / len(grid.minors(release.library))
        for release in grid.pair_named(name)
    )
    return first - second
