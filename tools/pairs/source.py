"""Reads a release's source, and never runs it: what it imports from another library, and what it defines."""

from __future__ import annotations

import ast
import functools
import importlib.util
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

STATEMENT = r"^ *(?:from +({0}(?:\.[\w.]+)?) +import +(\([^)]*\)|.*)|import +({0}(?:\.[\w.]+)?)\b)"
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Import:
    module: str
    name: str = ""  # empty for `import module`

    def __str__(self) -> str:
        return f"{self.module}.{self.name}".rstrip(".")


class Source:
    """One unpacked package."""

    def __init__(self, folder: Path, library: str) -> None:
        self._folder, self._library = folder, library
        self._texts: dict[Path, str] = {}
        self._bindings: dict[Path, set[str]] = {}

    def mentions(self, library: str) -> dict[Import, list[Path]]:
        """The files that seem to import each name. A text search, because parsing every file takes minutes."""
        found: dict[Import, list[Path]] = {}
        pattern = re.compile(STATEMENT.format(library), re.MULTILINE)
        for path in sorted((self._folder / self._library).rglob("*.py")):
            text = self._text(path)
            for module, names, plain in (
                pattern.findall(text) if f"from {library}" in text or f"t {library}." in text else ()
            ):
                listed = re.findall(r"(\w+)(?: +as +\w+)?", re.sub(r"#.*", "", names))
                for wanted in [Import(plain)] if plain else [Import(module, name) for name in listed]:
                    found.setdefault(wanted, []).append(path)
        return found

    def provides(self, wanted: Import) -> bool:
        path = self._file(wanted.module)
        if path is None:
            return self._is_compiled(wanted.module) or (not wanted.name and self._folder_of(wanted.module).is_dir())
        return not wanted.name or self.provides(Import(str(wanted))) or self._defines(wanted.module, path, wanted.name)

    def _defines(self, module: str, path: Path, name: str, depth: int = 0) -> bool:
        text = self._text(path)
        if name in text and name in self._bound(path):
            return True
        package = module if path.stem == "__init__" else module.rpartition(".")[0]
        for relative in _starred(text) if depth < 5 else ():
            starred = importlib.util.resolve_name(relative, package)
            other = self._file(starred)
            if self._defines(starred, other, name, depth + 1) if other else self._is_compiled(starred):
                return True
        return False

    def _bound(self, path: Path) -> set[str]:
        if path not in self._bindings:
            self._bindings[path] = set(_names_bound_by(ast.parse(self._text(path))))
        return self._bindings[path]

    def _is_compiled(self, module: str) -> bool:
        """The names in an extension can't be read, so they are taken to be there."""
        return module.startswith("torch._C")

    def _folder_of(self, module: str) -> Path:
        return self._folder.joinpath(*module.split("."))

    @functools.cache  # noqa: B019
    def _file(self, module: str) -> Path | None:
        base = self._folder_of(module)
        return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)

    def _text(self, path: Path) -> str:
        if path not in self._texts:
            self._texts[path] = path.read_text(encoding="utf-8", errors="replace")
        return self._texts[path]


@functools.lru_cache(maxsize=4096)
def _starred(text: str) -> list[str]:
    return re.findall(r"from +([\w.]+) +import +\*", text) if "import *" in text else []


def _names_bound_by(node: ast.AST) -> Iterator[str]:
    """In any branch. A lazy package lists its names under `if TYPE_CHECKING`, or only as strings."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, DEFINITIONS):
            yield child.name
            if child.name == "__getattr__":
                yield from _strings(child)
        elif isinstance(child, ast.Assign) and ast.unparse(child.targets[0]).startswith("_import_structure"):
            yield from _strings(child.value)
        elif isinstance(child, ast.alias):
            yield child.asname or child.name.partition(".")[0]
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        else:
            yield from _names_bound_by(child)


def _strings(node: ast.AST) -> Iterator[str]:
    return (leaf.value for leaf in ast.walk(node) if isinstance(leaf, ast.Constant) and isinstance(leaf.value, str))


@functools.cache
def unconditional_imports(path: Path) -> dict[Import, str]:
    """When each import runs: at "import" of the file, or at a "call". Those that the file guards are left out."""
    found: dict[Import, str] = {}
    for wanted, moment in _imports(ast.parse(path.read_text(encoding="utf-8", errors="replace")), "import"):
        found[wanted] = max(moment, found.get(wanted, moment))
    return found


def _imports(node: ast.AST, moment: str) -> Iterator[tuple[Import, str]]:
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield from ((Import(node.module, alias.name), moment) for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from ((Import(alias.name), moment) for alias in node.names)
    elif not _guards(node):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            moment = "call"
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from _imports(child, moment)


def _guards(node: ast.AST) -> bool:
    """A handler or a test. `if is_peft_available():` and its like are none: they hold for any release."""
    if isinstance(node, ast.If):
        return not re.fullmatch(
            r"is_(torch|transformers|accelerate|peft|deepspeed)_available\(\)", ast.unparse(node.test)
        )
    return isinstance(node, ast.Try) and bool(node.handlers)
