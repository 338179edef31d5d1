"""What the bytecode of a script's loss shows: whether it takes the label count, and whether it scales by hand."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

COUNT = "num_items_in_batch"
ACCUMULATION = r"(?i)accum(?!ulate|ulator)|grad_acc|(^|_)(gas|ga_steps)$"
RANKS = r"(?i)num_processes|world|average_tokens|all_reduce|n_gpu|_ranks"
MEAN_LOSSES = {"CrossEntropyLoss", "BCEWithLogitsLoss", "MSELoss"}
STOCK = ("torch.", "transformers.", "accelerate.", "peft.")


def takes_count(method: Any) -> bool:
    return takes_count_by_name(method) or takes_count_by_position(method)


def takes_count_by_name(method: Any) -> bool:
    parameters = inspect.signature(method).parameters
    return COUNT in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def takes_count_by_position(training_step: Any) -> bool:
    parameters = inspect.signature(training_step).parameters.values()
    kinds = [p.kind for p in parameters if p.name != "return_outputs"]
    return inspect.Parameter.VAR_POSITIONAL in kinds or kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) > 2


def function_of(candidate: Any) -> FunctionType | None:
    while isinstance(candidate, functools.partial):
        candidate = candidate.func
    if callable(candidate) and not inspect.isroutine(candidate):
        candidate = getattr(candidate, "forward", type(candidate).__call__)
    found = inspect.unwrap(getattr(candidate, "__func__", candidate))
    found = getattr(found, "__func__", found)
    return found if isinstance(found, FunctionType) else None


def own_functions(owner: object, roots: Iterable[Any]) -> list[FunctionType]:
    """The functions among `roots` that are not the libraries', and the methods and globals that those name."""
    found: list[FunctionType] = []
    waiting = list(roots)
    while waiting:
        function = function_of(waiting.pop())
        if function is None or function in found or str(function.__module__).startswith(STOCK):
            continue
        found.append(function)
        for name in {step.argval for step in _until_backward(function.__code__) if step.opcode in dis.hasname}:
            named = [function.__globals__.get(name), *(vars(cls).get(name) for cls in type(owner).__mro__)]
            waiting += [value for value in named if isinstance(value, FunctionType)]
    return found


def scales_by_hand(functions: Iterable[FunctionType], accumulation: int) -> bool:
    """trl's trainers are left out: those that scale their loss declare it."""
    return any(
        _names(function, ACCUMULATION) or _divides_loss_by(function, accumulation) or _only_sums(function)
        for function in functions
        if not str(function.__module__).startswith("trl.")
    )


def minds_the_ranks(functions: Iterable[FunctionType]) -> bool:
    return any(_names(function, RANKS) for function in functions)


def never_reads_count(method: Any) -> bool:
    function = function_of(method)
    if function is None:
        return False
    parameters = inspect.signature(function).parameters.values()
    holders = {p.name for p in parameters if p.name == COUNT or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return holders.isdisjoint(_words(_instructions(function.__code__)))


def stock_head_ignores_count(model: Any) -> bool:
    """It builds one of torch's losses itself, or calls `loss_function` without its keyword arguments."""
    function = function_of(type(model).forward)
    if function is None or not function.__module__.startswith("transformers.models."):
        return False
    words = list(_words(_instructions(function.__code__)))
    if "loss_function" not in words:
        return COUNT not in words and not MEAN_LOSSES.isdisjoint(words)
    return not any(word == COUNT or word.endswith("kwargs") for word in words[words.index("loss_function") :])


def _names(function: FunctionType, pattern: str) -> bool:
    return any(word.isidentifier() and re.search(pattern, word) for word in _words(_until_backward(function.__code__)))


def _divides_loss_by(function: FunctionType, number: int) -> bool:
    """As in `loss / 4` or `return ... / STEPS`, but not `logits / 4` or `(first + second) / 2`."""
    known = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not yet assigned
            known[name] = cell.cell_contents
    steps = _until_backward(function.__code__)
    for dividend, divisor, operation, after in zip(steps, steps[1:], steps[2:], steps[3:]):
        value = known.get(divisor.argval) if divisor.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else divisor.argval
        if _is_division(operation) and divisor.opname.startswith("LOAD") and type(value) is int and value == number:
            averages_two = number == 2 and (dividend.opname == "BINARY_ADD" or dividend.argrepr == "+")
            about_loss = "loss" in dividend.argrepr + after.argrepr or after.opname == "RETURN_VALUE"
            if about_loss and not averages_two:
                return True
    return False


def _only_sums(function: FunctionType) -> bool:
    """A loss with reduction="sum" adds up over the micro-batches as it is."""
    steps = _until_backward(function.__code__)
    sums = any(step.opname == "LOAD_CONST" and step.argval == "sum" for step in steps)
    return sums and not any(_is_division(step) or step.argval in ("mean", "div") for step in steps)


def _is_division(step: dis.Instruction) -> bool:
    return step.opname.endswith("TRUE_DIVIDE") or (step.opname == "BINARY_OP" and step.argrepr in ("/", "/="))


def _until_backward(code: CodeType) -> list[dis.Instruction]:
    """What a training step does after backward only changes the loss that is logged."""
    steps = list(_instructions(code))
    last = max((index for index, step in enumerate(steps) if step.argval == "backward"), default=len(steps))
    end = next((index for index in range(last, len(steps)) if steps[index].opname == "POP_TOP"), len(steps))
    return steps[: end + 1]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield from _instructions(step.argval) if isinstance(step.argval, CodeType) else [step]


def _words(steps: Iterable[dis.Instruction]) -> Iterator[str]:
    for step in steps:
        values = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        yield from (value for value in values if isinstance(value, str))
