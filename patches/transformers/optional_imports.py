"""Before it loads a model's own code, transformers imports every package that the file names, even inside a function.

An add-on that only one unused method needs, and that is itself too old to import, stops the load. Such an import now
waits for its function. A package that isn't installed is still reported at once.
"""

from __future__ import annotations

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Leave an import inside a function of a model's own code until the function runs.",
    kind="crash",
    when=("transformers>=4.31",),
    module="transformers.dynamic_module_utils",
    symptom=("cannot import name 'long_gone'", "requires the following packages"),
    errors=("in check_imports >> cannot import name",),
    remedy="Put the import in a try block, or upgrade the add-on.",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("get_imports", leave_out_those_in_functions)


def leave_out_those_in_functions(original: Original, filename: Any) -> list[str]:
    named = original(filename)
    at_the_top = set(run_at_import(ast.parse(Path(filename).read_bytes())))
    kept = [name for name in named if name in at_the_top or not is_installed(name)]
    if any(name not in kept and name not in sys.modules for name in named):  # one that is imported can't fail
        took_effect()
    return kept


def run_at_import(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield (node.module or "").partition(".")[0]
    elif not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        for child in ast.iter_child_nodes(node):
            yield from run_at_import(child)


def is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def reproduce(device: str, folder: Path) -> None:
    import sys

    from transformers.dynamic_module_utils import check_imports

    from compatshim.proof import oracle

    sys.path.append(str(folder))
    (folder / "stale_add_on.py").write_text("from json import long_gone\n")
    (folder / "model.py").write_text("import json\n\ndef stream():\n    import stale_add_on\n")
    assert check_imports(folder / "model.py") == []
    (folder / "model.py").write_text("def stream():\n    import never_installed\n")
    with oracle.stopped("never_installed"):
        check_imports(folder / "model.py")
