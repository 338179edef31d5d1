"""Puts the name of the file into the error of a load that fails."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Mark

from ._shadow import shadowed

ADVICE = "Nothing was changed on disk; restore the file, or use an earlier checkpoint."


class Reads:
    """The files that `torch.load` was given."""

    def __init__(self) -> None:
        self.load = torch.load
        self.latest: object = None
        self.failure: Exception | None = None

    def __call__(self, f: Any, *args: Any, **kwargs: Any) -> Any:
        self.latest = f if isinstance(f, (str, os.PathLike)) else self.latest
        try:
            return self.load(f, *args, **kwargs)
        except (FileNotFoundError, MemoryError, torch.cuda.OutOfMemoryError):
            raise
        except pickle.UnpicklingError as error:
            self.failure = pickle.UnpicklingError(
                f"compatshim: {f} is damaged, or holds objects that are not plain data, so it is refused.\n{error}"
            )
            raise self.failure from None
        except Exception as error:
            self.failure = unreadable(f, error)
            raise self.failure from error


def unreadable(path: object, error: Exception) -> RuntimeError:
    return RuntimeError(f"compatshim: {path} can't be loaded ({type(error).__name__}: {error}). {ADVICE}")


@contextlib.contextmanager
def named(folder: Any, took_effect: Mark) -> Iterator[Reads]:
    reads = Reads()
    try:
        with shadowed(torch, "load", reads):
            yield reads
    except Exception as error:
        if error is not reads.failure and (
            isinstance(error, OSError) or error.args == ("cuda",)
        ):  # a run without a GPU
            raise
        took_effect()
        if error is reads.failure:
            raise
        if damaged := first_damaged(folder):
            raise unreadable(damaged, error) from error
        if isinstance(error, KeyError):
            raise unreadable(reads.latest or folder, error) from error
        if len(error.args) == 1 and isinstance(error.args[0], str) and "compatshim:" not in error.args[0]:
            error.args = (f"{error}\ncompatshim: this came while loading {reads.latest or weights_in(folder)}.",)
        raise


def weights_in(folder: Any) -> Path:
    return next(iter(sorted(Path(folder).glob("*.safetensors*"))), Path(folder))


def first_damaged(folder: Any) -> Path | None:
    """Among the files that other readers than torch's open."""
    for path in sorted(Path(folder).glob("*")):
        try:
            if path.suffix == ".safetensors":
                tensor_names(path)
            elif path.name.endswith(("config.json", "index.json")):
                json.loads(path.read_text(encoding="utf-8"))
        except (ValueError, KeyError, TypeError, AttributeError):
            return path
    return None


def tensor_names(path: Path) -> list[str]:
    """A safetensors file starts with the length of its table of contents, which says where each tensor ends."""
    with path.open("rb") as file:
        size, length = path.stat().st_size, int.from_bytes(file.read(8), "little")
        if length > size:
            raise ValueError("the table of contents is longer than the file")
        contents = json.loads(file.read(length))
    contents.pop("__metadata__", None)
    if 8 + length + max((entry["data_offsets"][1] for entry in contents.values()), default=0) != size:
        raise ValueError("the file is not as long as its table of contents says")
    return list(contents)
