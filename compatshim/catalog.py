"""Lists the patch files and reads their declarations without running them."""

from __future__ import annotations

import ast
import importlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, cast

from compatshim.patch import Patch

PACKAGE = "compatshim.patches"
GATE_FIELD = re.compile(r"\n    (kind|when|module|also|written_for)=(.*(?:\n     .*)*)")
COMMENT_OR_STRING = re.compile(r"""#.*|["']([^"']*)["']""")


class Gate(NamedTuple):
    """The part of a declaration that decides whether and when the patch is loaded."""

    kind: str
    when: tuple[str, ...]
    module: str
    also: tuple[str, ...]
    written_for: str

    @property
    def on_by_default(self) -> bool:
        return self.kind != "opt-in" and not self.written_for


def files() -> dict[str, Path]:
    """Each patch's file by id. Names that start with an underscore are helpers."""
    (root,) = _package().__path__
    folders = sorted(Path(root).glob("[!_]*"))
    return {
        f"{folder.name}.{name[:-3]}": folder / name
        for folder in filter(Path.is_dir, folders)
        for name in sorted(os.listdir(folder))
        if name.endswith(".py") and not name.startswith(("_", "."))
    }


def gate(path: Path) -> Gate:
    """Every job reads each patch's gate, and Python's parser would take five times as long."""
    fields = GATE_FIELD.findall(_arguments(path))
    strings = {name: tuple(filter(None, COMMENT_OR_STRING.findall(value))) for name, value in fields}
    kind, module, written_for = ("".join(strings.get(name, ())) for name in ("kind", "module", "written_for"))
    if not (kind and module and "when" in strings):
        raise ValueError(f"{path} doesn't give kind, when and module as literals, each on a line of its own")
    return Gate(kind, strings["when"], module, strings.get("also", ()), written_for)


def declaration(path: Path) -> Patch:
    call = cast(ast.Call, ast.parse(f"Patch({_arguments(path)}\n)", mode="eval").body)
    return Patch(**{str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords})


def cause(patch_id: str) -> str:
    return ast.get_docstring(ast.parse(files()[patch_id].read_text(encoding="utf-8"))) or ""


def declarations() -> dict[str, Patch]:
    return {patch_id: declaration(path) for patch_id, path in files().items()}


def load(patch_id: str) -> ModuleType:
    return importlib.import_module(f"{_package().__name__}.{patch_id}")


def _arguments(path: Path) -> str:
    arguments, closed, _ = path.read_bytes().partition(b"PATCH = Patch(")[2].partition(b"\n)")
    if not closed:
        raise ValueError(f"{path} has no PATCH = Patch(...)")
    return arguments.decode()


def _package() -> ModuleType:
    """Python started in a clone finds the source ahead of the installed copy, and there the patches lie beside it."""
    try:
        return importlib.import_module(PACKAGE)
    except ModuleNotFoundError:
        clone = Path(__file__).parent.parent
        if not (clone / "pyproject.toml").exists():
            raise
    sys.modules["compatshim"].__path__.append(str(clone))
    return importlib.import_module(PACKAGE)
