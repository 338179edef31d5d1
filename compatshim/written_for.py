"""Reads which versions a script was written for, from pins or from a requirements file."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from compatshim.trigger import LIBRARIES

EXAMPLE = "such as transformers==4.33,trl==0.7"
NEXT_PIN = re.compile(r"[,\s]+(?=[A-Za-z])(?![^\[]*\])")  # not inside a range or a list of extras
COMMENT = re.compile(r"(^|\s)#.*")
INCLUDE = re.compile(r"(?:-r|-c|--requirement|--constraint)[\s=]*(.+)")
OUR_NAME = re.compile(rf"({'|'.join(LIBRARIES)})(?![\w.-])", re.IGNORECASE)
NAME_IN_URL = re.compile(rf"[/=]({'|'.join(LIBRARIES)})(?=$|[/@#\[\s&]|\.git|-\d)", re.IGNORECASE)
VERSION_IN_URL = re.compile(r"(?:@v?|/v|/archive/|/tags/|[a-z]-)(\d+\.\d+(?:\.\d+)?)", re.IGNORECASE)
QUOTED = re.compile(r"""["']([\w-]+(?:\[[^]]*\])?\s*[<>=~!@][^"']*)["']""")


class UnreadableSpec(ValueError):
    """The spec, or a file that it names, can't be understood."""


def read(spec: str) -> dict[str, str]:
    """The version of each library. A range counts as its lowest version, which the script is sure to have run on."""
    spec = spec.strip()
    if not spec:
        return {}
    if _is_file(spec) or not re.search(r"[<>=]", spec):
        found = [pin for line, place in _lines(Path(spec).expanduser(), ()) if (pin := _pin(line, place))]
    else:
        found = [_inline(text) for text in NEXT_PIN.split(spec.strip(", "))]
    if not found:
        raise UnreadableSpec(f"{spec} gives no version of {', '.join(LIBRARIES)}; give pins instead, {EXAMPLE}")
    versions: dict[str, str] = {}
    for library, version, _ in sorted(found, key=lambda pin: (pin[2], Version(pin[1]))):
        versions[library] = version  # an exact pin beats a bound, and the higher of two bounds holds
    return dict(sorted(versions.items()))


def _is_file(spec: str) -> bool:
    try:
        return Path(spec).is_file()
    except (OSError, ValueError):
        return False


def _inline(text: str) -> tuple[str, str, int]:
    pin = _pin(text, "the spec")
    if pin is None:
        raise UnreadableSpec(f"'{text}' is not a version of {', '.join(LIBRARIES)}; give pins {EXAMPLE}")
    return pin


def _lines(path: Path, including: tuple[Path, ...]) -> Iterator[tuple[str, str]]:
    """Each requirement, and where it stands."""
    text = _text(path)
    if path.suffix in (".toml", ".py"):
        for number, line in enumerate(text.splitlines(), 1):
            yield from ((quoted, f"{path}:{number}") for quoted in QUOTED.findall(COMMENT.sub("", line)))
        return
    joined = ""
    for number, part in enumerate([*text.splitlines(), ""], 1):
        joined += COMMENT.sub("", part).rstrip()
        if joined.endswith("\\"):
            joined = joined[:-1]
            continue
        line, joined = joined.strip(), ""
        if included := INCLUDE.fullmatch(line):
            other, seen = path.parent / included[1].strip("\"'"), (*including, path.resolve())
            if other.resolve() not in seen:
                yield from _lines(other, seen)
        elif line:
            yield re.sub(r"^(-e|--editable)[\s=]*|\s+--\w.*", "", line), f"{path}:{number}"


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UnreadableSpec(f"can't read {path}: {cause}; give a requirements file, or pins {EXAMPLE}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's `pip freeze >` writes it
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise UnreadableSpec(f"{path} is not a text file")
    return text


def _pin(line: str, place: str) -> tuple[str, str, int] | None:
    """The library, its version, and how firmly that is stated. None for a line that says nothing about ours."""
    named = OUR_NAME.match(line)
    if "://" in line or line.endswith((".whl", ".tar.gz")):
        library, version = named or NAME_IN_URL.search(f"/{line}"), VERSION_IN_URL.search(line.rpartition("://")[2])
        return (library[1].lower(), version[1], 2) if library and version and not line.startswith("-") else None
    if not named:
        return None
    try:
        requirement = Requirement(line)
        stated = [
            _bound(clause.operator, clause.version) for clause in requirement.specifier if clause.operator != "!="
        ]
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
    except (InvalidRequirement, InvalidVersion):
        raise UnreadableSpec(f"'{line}' in {place} is not a requirement, {EXAMPLE}") from None
    if not stated:
        return None
    firmness, version_text = max(stated)
    return named[1].lower(), version_text, firmness if applies else -1


def _bound(operator: str, text: str) -> tuple[int, str]:
    release = list(Version(text.removesuffix(".*")).release)
    if operator == "<":  # a version just below it
        while len(release) > 1 and not release[-1]:
            release.pop()
        release = [*release[:-1], max(release[-1] - 1, 0), 99]
    return (0 if operator.startswith("<") else 1 if operator.startswith(">") else 2), ".".join(map(str, release))
