"""Changes a checkpoint's files as a full disk, another NumPy or a stranger would."""

from __future__ import annotations

import zipfile
from collections.abc import Callable
from pathlib import Path

import torch

NUMPY_1, NUMPY_2 = b"cnumpy.core.multiarray\n", b"cnumpy._core.multiarray\n"


class Foreign:
    """Harmless, but no restricted loader knows it."""


def truncate(path: Path) -> None:
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def add_object(path: Path) -> None:
    torch.save({"object": Foreign()}, path)


def as_the_other_numpy(folder: Path) -> None:
    """NumPy 1 and 2 write the same pickles, apart from the name of one module."""
    for path in filter(zipfile.is_zipfile, folder.iterdir()):
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                old, new = (NUMPY_1, NUMPY_2) if NUMPY_1 in content else (NUMPY_2, NUMPY_1)
                archive.writestr(name, content.replace(old, new) if name.endswith(".pkl") else content)


def require_named(path: Path, damage: Callable[[Path], object], load: Callable[[], object]) -> None:
    """With `path` damaged, the load must fail, name it, and leave its folder as it was."""
    intact, message = path.read_bytes(), "there was none"
    damage(path)
    before = contents(path.parent)
    try:
        load()
    except Exception as error:
        message = str(error)
    assert str(path) in message, f"the error doesn't name {path.name}: {message[:200]}"
    assert contents(path.parent) == before, "the failed load changed the checkpoint"
    path.write_bytes(intact)


def contents(folder: Path) -> dict[Path, bytes | None]:
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}
