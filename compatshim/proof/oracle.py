"""The right answer: a plain PyTorch loop in one process, under SGD, and ways to compare a run with it."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

LEARNING_RATE = 0.1
WRAPPER_NAMES = re.compile(r"^(module\.)+|_orig_mod\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.")

Weights = dict[str, torch.Tensor]
Scenario = TypeVar("Scenario")


@dataclass(frozen=True)
class PlainRun:
    start: Weights
    end: Weights
    losses: list[float]

    def assert_matched_by(self, model: nn.Module, tolerance: float = 1e-3) -> None:
        """The tolerance is a share of the update's size. Every rank must call this."""
        got = weights(model)
        assert got.keys() == self.end.keys(), f"other parameters than a plain loop's: {got.keys() ^ self.end.keys()}"
        error = distance(got, self.end) / distance(self.start, self.end)
        assert error < tolerance, f"the weights differ from a plain loop's by {error:.1%} of its update"

    def assert_losses(self, losses: Sequence[float], tolerance: float = 2e-3) -> None:
        close = len(losses) == len(self.losses) and all(abs(a - b) < tolerance for a, b in zip(losses, self.losses))
        assert close, f"the losses differ from a plain loop's: {losses}, not {self.losses}"


def plain_loop(
    model: nn.Module,
    batches: Iterable[Any],
    loss_of: Callable[[nn.Module, Any], torch.Tensor],
    clip: float | None = None,
    rates: Sequence[float] | None = None,
) -> PlainRun:
    """One update for each batch. A batch holds the rows of all ranks and all accumulation steps."""
    start, optimizer, losses = weights(model), sgd(model), []
    for step, batch in enumerate(batches):
        loss = loss_of(model, batch)
        loss.backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.param_groups[0]["lr"] = rates[step] if rates else LEARNING_RATE
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return PlainRun(start, weights(model), losses)


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)


def weights(model: nn.Module) -> Weights:
    """Whole float32 copies on the CPU, however the model is wrapped or sharded."""
    with _unpartitioned(model):
        state = {name: getattr(value, "full_tensor", value.detach)() for name, value in model.state_dict().items()}
        return {WRAPPER_NAMES.sub("", name): value.detach().float().cpu().clone() for name, value in state.items()}


def distance(first: Weights, second: Weights) -> float:
    return float(torch.stack([(first[name] - second[name]).norm() for name in first]).norm())


def _unpartitioned(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    partitioned = [p for p in model.parameters() if hasattr(p, "ds_id") and not p.ds_active_sub_modules]
    if not partitioned:
        return contextlib.nullcontext()
    import deepspeed

    context: contextlib.AbstractContextManager[Any] = deepspeed.zero.GatheredParameters(partitioned)
    return context


@contextlib.contextmanager
def told(*phrases: str) -> Iterator[None]:
    """The block must write a line with all of `phrases` to rank 0's stderr."""
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        yield
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        said = any(all(phrase in line for phrase in phrases) for line in stderr.getvalue().splitlines())
        assert said, f"the user was not told: no line holds {phrases} in {stderr.getvalue()[-500:]!r}"


@contextlib.contextmanager
def stopped(*phrases: str) -> Iterator[None]:
    """The block must raise an error that holds all of `phrases`. Any other error passes through."""
    try:
        yield
    except Exception as error:
        if not all(phrase in str(error) for phrase in phrases):
            raise
    else:
        raise AssertionError(f"it went on without an error that holds {phrases}")


def each(*scenarios: Scenario) -> Iterator[Scenario]:
    """Name each scenario in the output as its turn comes, so that a failure can be placed."""
    for scenario in scenarios:
        print("scenario:", scenario, flush=True)
        yield scenario
