"""Whether the script is old: by what COMPATSHIM_WRITTEN_FOR declares, or else by its use of a removed name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from packaging.version import Version

from compatshim import versions
from compatshim.messages import warn

DATED = ("transformers", "trl", "peft")
# Releases of the same months. They stand in for a library that the declaration leaves out.
CONTEMPORARIES = (
    ("4.28", "0.4", "0.3"),
    ("4.33", "0.7", "0.5"),
    ("4.36", "0.7.5", "0.7"),
    ("4.39", "0.8", "0.10"),
    ("4.42", "0.9", "0.11"),
    ("4.45", "0.11", "0.13"),
    ("4.46", "0.12", "0.13.2"),
    ("4.47", "0.13", "0.14"),
    ("4.49", "0.15", "0.14.1"),
    ("4.50", "0.16", "0.15"),
    ("4.51", "0.17", "0.15.2"),
    ("4.53", "0.19", "0.16"),
    ("4.55", "0.21", "0.17"),
    ("4.56", "0.22", "0.17.1"),
    ("4.57", "0.24", "0.18"),
    ("5.2", "0.29", "0.19"),
)

_declared: dict[str, str] = {}
_evidence: dict[str, str] = {}  # each removed name that the script used, and the last release that had it
_told: set[str] = set()
_known_to_be_old = False  # kept ready, because hooks ask at every layer, also while they are compiled


class OldDefault(NamedTuple):
    """A default whose absence harms an old script."""

    description: str
    until: str  # the releases that had it, such as "transformers<5.0"
    catch_up: Callable[[], None] = lambda: None  # corrects what was built before the evidence came

    @property
    def wanted(self) -> bool:
        return declared(self.until) if _declared else bool(_evidence)

    def announce(self) -> None:
        """Mark this default's patch, and say one line for all the defaults that the script gets."""
        if self in defaults:
            defaults[self]()
        if self.description not in _told:
            untold = [other.description for other in defaults if other.wanted and other.description not in _told]
            _told.update(untold)
            cause = "was declared as older" if _declared else f"uses the removed {next(iter(_evidence))}"
            hint = "" if _declared else " COMPATSHIM_WRITTEN_FOR overrides this, and restores the old arithmetic too."
            warn(f"the script {cause}, so it gets the old defaults: {'; '.join(untold)}.{hint}")


defaults: dict[OldDefault, Callable[[], None]] = {}  # those of the applied patches, each with what marks its patch
awaiting_evidence: list[Callable[[], None]] = []  # the changes that only an old script gets


def declare(pins: Iterable[tuple[str, str]]) -> None:
    global _known_to_be_old
    given = dict(pins)
    _declared.clear()
    _meets.cache_clear()
    anchor = next((library for library in DATED if library in given), None)
    if anchor is not None:
        earlier = [row for row in CONTEMPORARIES if Version(row[DATED.index(anchor)]) <= Version(given[anchor])]
        _declared.update(zip(DATED, (earlier or CONTEMPORARIES[:1])[-1]), **given)
    _known_to_be_old = bool(_evidence) or declared("transformers<5.0")


def declared(condition: str) -> bool:
    """Whether the declared versions meet a requirement such as "trl<0.17"."""
    return bool(_declared) and _meets(condition)


@functools.cache  # some hooks ask at every step
def _meets(condition: str) -> bool:
    library, specifier = versions.split(condition)
    return library in _declared and versions.satisfies(_declared[library], specifier)


def is_old() -> bool:
    """Whether the script is known to be from before transformers 5, or to use a removed name."""
    return _known_to_be_old


def predates(condition: str) -> bool:
    """Like `declared`, but without a declaration it goes by the last release that had the names in use."""
    library, specifier = versions.split(condition)
    if _declared:
        return declared(condition)
    latest = filter(None, (_at_the_latest(library, *release.split()) for release in _evidence.values()))
    return any(versions.satisfies(version, specifier) for version in latest)


def note(removed_name: str, last_release: str) -> None:
    """The script has used a name that lasted until a release such as "trl 0.19"."""
    global _known_to_be_old
    first, _known_to_be_old = not _evidence, True
    _evidence.setdefault(removed_name, last_release)
    while awaiting_evidence:
        awaiting_evidence.pop(0)()
    if first and not _declared:
        for default in list(defaults):
            default.catch_up()


def _at_the_latest(library: str, other: str, version: str) -> str | None:
    if other == library or other not in DATED:
        return version if other == library else None
    later = (row for row in CONTEMPORARIES if Version(row[DATED.index(other)]) >= Version(version))
    return next((row[DATED.index(library)] for row in later), None)
