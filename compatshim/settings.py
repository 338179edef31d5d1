"""The COMPATSHIM_* variables."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from compatshim.messages import warn
from compatshim.trigger import OFF, ON

DEFAULT_RANK_WAIT = 30.0
WRITTEN_FOR = "COMPATSHIM_WRITTEN_FOR"


class BadSetting(ValueError):
    """Going on would train with other arithmetic than the user asked for."""

    stops_the_job = True


class Settings(NamedTuple):
    on: bool
    enable: tuple[str, ...]
    disable: tuple[str, ...]
    strict: bool
    written_for: tuple[tuple[str, str], ...] = ()

    def warn_of_unknown_ids(self, ids: Iterable[str]) -> None:
        known = list(ids)
        for pattern in self.enable + self.disable:
            if not any(fnmatchcase(patch_id, pattern) for patch_id in known):
                warn(unknown_id(pattern, known))


def read(
    enable: Iterable[str] | str = (),
    disable: Iterable[str] | str = (),
    strict: bool | None = None,
    written_for: str | os.PathLike[str] | None = None,
) -> Settings:
    """The environment's settings, with the arguments of `activate()` added."""
    return Settings(
        on=_switch("COMPATSHIM", default=True),
        enable=_patterns(os.environ.get("COMPATSHIM_ENABLE", "")) + _patterns(enable),
        disable=_patterns(os.environ.get("COMPATSHIM_DISABLE", "")) + _patterns(disable),
        strict=_switch("COMPATSHIM_STRICT", default=False) if strict is None else strict,
        written_for=_pins(os.environ.get(WRITTEN_FOR, ""), WRITTEN_FOR)
        if written_for is None
        else _pins(os.fspath(written_for), "written_for"),
    )


def for_children(written_for: str | None = None) -> dict[str, str]:
    """The variables, with any requirements file as pins: a child may run in another folder or on another machine."""
    variables = {name: value for name, value in os.environ.items() if name.partition("_")[0] == "COMPATSHIM"}
    if pins := read(written_for=written_for).written_for:
        variables[WRITTEN_FOR] = ",".join(f"{library}=={version}" for library, version in pins)
    return variables


def switched_off() -> bool:
    return not _switch("COMPATSHIM", default=True)


def rank_wait() -> float:
    """Seconds that a guard waits for the other ranks."""
    text = os.environ.get("COMPATSHIM_RANK_WAIT", "").strip()
    try:
        seconds = float(text or DEFAULT_RANK_WAIT)
    except ValueError:
        seconds = math.nan
    if seconds > 0:
        return seconds
    warn(f"COMPATSHIM_RANK_WAIT={text} is not a positive number of seconds; using {DEFAULT_RANK_WAIT:g}.")
    return DEFAULT_RANK_WAIT


def matches(patch_id: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(patch_id, pattern) for pattern in patterns)


def unknown_id(pattern: str, known: list[str]) -> str:
    import difflib

    nearest = difflib.get_close_matches(pattern, known, n=1, cutoff=0)
    return f"no patch matches '{pattern}'" + (f"; the nearest id is {nearest[0]}." if nearest else ".")


def _patterns(given: Iterable[str] | str) -> tuple[str, ...]:
    text = given if isinstance(given, str) else ",".join(given)
    return tuple(text.replace(",", " ").split())


def _pins(spec: str, source: str) -> tuple[tuple[str, str], ...]:
    if not spec.strip() or switched_off():
        return ()
    from compatshim import written_for

    try:
        return tuple(written_for.read(spec).items())
    except written_for.UnreadableSpec as error:
        raise BadSetting(f"{source}: {error}") from None


def _switch(name: str, *, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value in ON + OFF:
        return value in ON
    if value:
        warn(f"{name}={os.environ[name]} is neither on nor off; taking it as {'on' if default else 'off'}.")
    return default
