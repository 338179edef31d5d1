"""`compatshim enable` and `disable`: activation at every Python start in this environment."""

from __future__ import annotations

import argparse
import os
import site
import sysconfig
from pathlib import Path

from compatshim.cli.output import AddParser, CommandError

START_FILES = {
    # The guard keeps Python quiet if the package is deleted and this file is not.
    "compatshim.pth": (
        'import sys; any(getattr(finder.find_spec("compatshim", None), "origin", None) '
        'for finder in sys.meta_path if hasattr(finder, "find_spec")) and __import__("compatshim")\n'
    ),
    "compatshim.start": "compatshim.trigger:arm\n",  # replaces the line above from Python 3.15 (PEP 829)
}


def register(add_parser: AddParser) -> None:
    add_parser("enable", help="activate at every Python start in this environment").set_defaults(handler=enable)
    add_parser("disable", help="undo enable").set_defaults(handler=disable)


def enable(options: argparse.Namespace) -> int:
    record = _record()
    if record is None:
        raise CommandError("cannot enable: compatshim is not installed in this Python's site-packages")
    folder = record.parent.parent
    try:
        _list_in_record(record, listed=True)  # first, so that an uninstall removes whatever gets written
        for name, text in START_FILES.items():
            _replace(folder / name, text.encode())
    except OSError as error:
        raise CommandError(
            f"cannot enable: cannot write to {folder} ({error.strerror}); use `compatshim run -- COMMAND` instead"
        ) from None
    print(f"Enabled for every Python that uses {folder}")
    return 0


def disable(options: argparse.Namespace) -> int:
    present = [folder / name for folder in _site_folders() for name in START_FILES if (folder / name).exists()]
    record = _record()
    try:
        for path in present:
            path.unlink(missing_ok=True)
        if record is not None:
            _list_in_record(record, listed=False)
    except OSError as error:
        raise CommandError(f"cannot disable: cannot change {error.filename} ({error.strerror})") from None
    print(f"Disabled in {present[0].parent}" if present else "compatshim was not enabled here")
    return 0


def _site_folders() -> list[Path]:
    """The folders whose start files Python runs, in the order of sys.path."""
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [Path(folder) for folder in (*user, sysconfig.get_path("purelib"), *site.getsitepackages())]


def _record() -> Path | None:
    return next((record for folder in _site_folders() for record in folder.glob("compatshim-*.dist-info/RECORD")), None)


def _list_in_record(record: Path, *, listed: bool) -> None:
    """An uninstall removes the files in RECORD, and no others."""
    ours = [f"{name},,".encode() for name in START_FILES]
    before = record.read_bytes()
    lines = [line for line in before.splitlines(keepends=True) if line.strip() not in ours]
    if listed:
        lines = [line + b"\n" for line in ours] + lines
    if b"".join(lines) != before:
        _replace(record, b"".join(lines))


def _replace(path: Path, content: bytes) -> None:
    """Never in place: another Python may be starting, and uv hard-links installed files to its cache."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        draft.chmod(0o644)
        draft.replace(path)
    finally:
        if draft.exists():
            draft.unlink()
