"""Who asks for a removed name, and whether they only probe for it.

Code that supports both versions probes first. It must see what it would see without compatshim, and is not old.
"""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from compatshim import era, wrapping
from compatshim.trigger import LIBRARIES

NOT_THE_SCRIPT = (*LIBRARIES, "copy", "dataclasses", "diffusers", "inspect", "transformers_modules")
FORWARDERS = ("__get__", "__set__", "__getattr__", "__getattribute__", "__setattr__", "find_spec")
PLAIN = ("IMPORT", "LOAD_", "STORE_")  # the operations behind `import x` and `x.y`, as against a call of getattr
LOOKUP_ERRORS = {"ImportError", "ModuleNotFoundError", "AttributeError"}
ANY_ERROR = {"Exception", "BaseException", "None"}  # a bare `except` has None for a type


class Use(NamedTuple):
    by_script: bool
    probing: bool
    importing: bool = False
    literals: tuple[object, ...] | None = None  # of code that calls getattr, which may be walking through dir()

    def admit(self, name: str, last_release: str, *, evidence: bool = True) -> bool:
        """Whether to restore the name for this use. A script that really uses it is noted as old."""
        if self.probing:
            return self.by_script and era.is_old()
        if self.by_script and evidence and (self.literals is None or name.rpartition(".")[2] in self.literals):
            era.note(name, last_release)
        return True


def of_name() -> Use:
    """Call this below a `__getattr__`, a descriptor or a finder."""
    frame = _caller()
    operation = _operation(frame.f_code, frame.f_lasti)
    if _package(frame) in LIBRARIES and not operation.startswith(PLAIN):
        return Use(by_script=False, probing=True)  # the libraries probe often, and their files are long
    probing = _probes_for_name(frame.f_code, frame.f_lineno, operation)
    literals = None if operation.startswith(PLAIN) else frame.f_code.co_consts
    return Use(_in_script(frame), probing, operation.startswith("IMPORT"), literals)


def of_keyword() -> Use:
    """Call this below a hook."""
    frame = _caller()
    return Use(_in_script(frame), _retries_the_call(frame.f_code, frame.f_lineno))


def is_script() -> bool:
    return _in_script(_caller())


def package() -> str:
    """The top-level package of the caller."""
    return _package(_caller())


def _caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and not _forwards(frame):
        frame = frame.f_back
    while frame.f_back and _forwards(frame):
        frame = frame.f_back
    return frame


def _forwards(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    is_hook = module.startswith("compatshim.") and frame.f_back is not None and frame.f_back.f_globals is vars(wrapping)
    is_machinery = module == wrapping.__name__ or module.startswith(("importlib", "_frozen_importlib"))
    return is_hook or is_machinery or frame.f_code.co_name in FORWARDERS


def _in_script(frame: FrameType) -> bool:
    return _package(frame) not in NOT_THE_SCRIPT


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _operation(code: CodeType, offset: int) -> str:
    names = (dis.opname[opcode] for opcode in code.co_code[offset::-2])
    return next((name for name in names if name != "CACHE"), "")


@functools.lru_cache(maxsize=1024)
def _probes_for_name(code: CodeType, line: int, operation: str) -> bool:
    plain = operation.startswith(PLAIN)
    nodes = list(_enclosing(code.co_filename, line))
    if not nodes:  # no source, as with `python -c`
        names = set(code.co_names)
        return bool(names & LOOKUP_ERRORS) or (not plain and ("hasattr" in names or "getattr" not in names))
    calls = {(_callee(node), len(node.args)) for node in nodes if isinstance(node, ast.Call)}
    asks = calls & {("hasattr", 2), ("getattr", 3), ("find_spec", 1)}
    fetches = calls & {("getattr", 2), ("setattr", 3), ("import_module", 1), ("__import__", 1)}
    if not plain and (asks or not fetches):  # pickle, for one, looks names up in every module
        return True
    for attempt, handler in _fallbacks(nodes, line):
        narrow = operation.startswith("IMPORT") or (plain and len(attempt.body) == 1)
        if _caught(handler) & LOOKUP_ERRORS or (narrow and _caught(handler) & ANY_ERROR):
            return True
    return any(isinstance(node, ast.With) and _callee(node.items[0].context_expr) == "suppress" for node in nodes)


@functools.lru_cache(maxsize=1024)
def _retries_the_call(code: CodeType, line: int) -> bool:
    nodes = list(_enclosing(code.co_filename, line))
    callees = {_callee(node) for node in nodes if isinstance(node, ast.Call)}
    for _, handler in _fallbacks(nodes, line):
        retries = any(isinstance(node, ast.Call) and _callee(node) in callees for node in ast.walk(handler))
        moves_on = "TypeError" in _caught(handler) and isinstance(handler.body[-1], (ast.Continue, ast.Pass))
        if moves_on or (retries and _caught(handler) & {"TypeError", *ANY_ERROR}):
            return True
    return False


def _fallbacks(nodes: list[ast.AST], line: int) -> Iterator[tuple[ast.Try, ast.ExceptHandler]]:
    """The handlers round the line that carry on. One that raises or exits only reports a missing library."""
    for node in nodes:
        if isinstance(node, ast.Try) and line <= (node.body[-1].end_lineno or 0):
            for handler in node.handlers:
                last = handler.body[-1]
                if not isinstance(last, ast.Raise) and _callee(getattr(last, "value", last)) not in ("exit", "quit"):
                    yield node, handler


def _caught(handler: ast.ExceptHandler) -> set[str]:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return {"None" if kind is None else ast.unparse(kind) for kind in kinds}


def _callee(node: ast.AST | None) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _enclosing(filename: str, line: int) -> Iterator[ast.AST]:
    """The nodes that span the line, within its own function."""
    nodes = [node for node in ast.walk(_tree(filename)) if getattr(node, "lineno", line + 1) <= line <= _end(node)]
    starts = [node.lineno for node in nodes if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))]
    return (node for node in nodes if getattr(node, "lineno", 0) >= max(starts, default=0))


def _end(node: ast.AST) -> int:
    return getattr(node, "end_lineno", None) or 0


@functools.lru_cache(maxsize=4)
def _tree(filename: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):  # the file has changed since it was imported
        return ast.Module([], [])
