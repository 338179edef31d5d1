"""Lists the patch files and reads their declarations without running them."""

from __future__ import annotations

import ast
import importlib
import re
import sys
from pathlib import Path
from types import ModuleType

from compatshim.patch import Patch

PACKAGE = "compatshim.patches"
DECLARATION = re.compile(r"^PATCH = (Patch\(\n.*?^\))", re.MULTILINE | re.DOTALL)


def files() -> dict[str, Path]:
    """Each patch's file by id. Names that start with an underscore are helpers."""
    (root,) = _package().__path__
    return {f"{path.parent.name}.{path.stem}": path for path in sorted(Path(root).glob("[!_]*/[!_.]*.py"))}


def declaration(path: Path) -> Patch:
    found = DECLARATION.search(path.read_text(encoding="utf-8"))
    call = ast.parse(found[1], mode="eval").body if found else None
    if not isinstance(call, ast.Call):
        raise ValueError(f"{path} has no PATCH = Patch(...)")
    return Patch(**{str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords})


def cause(patch_id: str) -> str:
    return ast.get_docstring(ast.parse(files()[patch_id].read_text(encoding="utf-8"))) or ""


def declarations() -> dict[str, Patch]:
    return {patch_id: declaration(path) for patch_id, path in files().items()}


def load(patch_id: str) -> ModuleType:
    return importlib.import_module(f"{_package().__name__}.{patch_id}")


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
