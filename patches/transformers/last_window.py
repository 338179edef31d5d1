"""Trainer mishandles an epoch whose batches don't fill its last accumulation.

From 4.46 to 4.51 it sizes that accumulation by rows instead of batches, and plans one step too few for each epoch: it
skips batches, stops early and resumes at the wrong place. 4.46 also steps by a count that runs on across epochs. Up to
4.56 a resumed epoch, and up to 5.27.0 any epoch of a stream, ends without its last step, whose gradient joins the next.

Trainer is shown full accumulations, filled with micro-batches that do nothing.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer
from compatshim.versions import holds

from .._shadow import shadowed

PATCH = Patch(
    summary="Read and step on the short accumulation that ends an epoch.",
    kind="silent",
    when=("transformers>=4.46,<5.27.1",),
    module="transformers.trainer",
    symptom="times a plain loop's",
    remedy="Make the batches of an epoch a multiple of gradient_accumulation_steps, or upgrade to transformers 5.27.1.",
    upstream=("huggingface/transformers#37923",),
    cost="Callbacks get on_substep_end for the fillers too, and before 4.52 a loader whose length includes them.",
    needs=("accelerate", "transformers>=4.46"),  # earlier releases count steps across epochs by design
)

say = announcer(__name__)


class Filler(dict[str, Any]):
    """A micro-batch with no rows."""


class RoundedUp:
    """A loader whose length is a multiple of the accumulation."""

    def __init__(self, loader: Any, length: int) -> None:
        self._loader, self._length = loader, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Any:
        return iter(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # skip_first_batches asks what kind of loader it is
        return type(self._loader)


class Epochs:
    def __init__(self, trainer: Any, resuming: bool) -> None:
        self.trainer, self.accumulation = trainer, trainer.args.gradient_accumulation_steps
        self.plans_too_few = holds("transformers<4.52")
        self.loses_its_place = resuming and holds("transformers<4.57")
        self.batches: int | None = None  # in an epoch; a stream doesn't say
        self.first_step: int | None = None
        self.filled = 0  # the real micro-batches of an accumulation that has fillers

    def loader(self, get_train_dataloader: Original) -> Any:
        loader = get_train_dataloader()
        with contextlib.suppress(TypeError):
            self.batches = len(loader)
        if self.plans_too_few and self.batches and self.batches % self.accumulation:
            return RoundedUp(loader, self.steps_in_epoch() * self.accumulation)
        return loader

    def steps_in_epoch(self) -> int:
        return math.ceil((self.batches or 0) / int(self.accumulation))

    def would_miss_the_step(self) -> bool:
        if not self.batches or self.plans_too_few:
            return True
        epoch, place = divmod(self.first_step or 0, self.steps_in_epoch())
        return self.loses_its_place and place > 0 and epoch == self.trainer.state.global_step // self.steps_in_epoch()

    def window(self, get_batch_samples: Original, *args: Any, **kwargs: Any) -> Any:
        if args and not isinstance(args[0], Iterator):  # before 0.12, trl has a method of this name for another job
            return get_batch_samples(*args, **kwargs)
        if self.first_step is None:
            self.first_step = self.trainer.state.global_step
        batches, count = get_batch_samples(*args, **kwargs)
        self.filled = len(batches) if 0 < len(batches) < self.accumulation and self.would_miss_the_step() else 0
        if not self.filled:
            return batches, count
        say(
            f"an epoch ends with {len(batches)} of {self.accumulation} micro-batches, which this Trainer would skip or "
            "merge into the next epoch. They now make a step of their own, as from transformers 5.27.1.",
            topic="short",
        )
        fields = batches[0].items() if isinstance(batches[0], Mapping) else ()
        filler = Filler({name: value[:0] for name, value in fields if torch.is_tensor(value) and value.dim()})
        return [filler] * (self.accumulation - len(batches)) + batches, count  # first: the last one syncs the ranks

    def step(self, training_step: Original, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, Filler):
            return torch.zeros((), device=self.trainer.args.device)
        if self.filled and hasattr(self.trainer, "current_gradient_accumulation_steps"):
            self.trainer.current_gradient_accumulation_steps = self.filled
        return training_step(model, inputs, *args, **kwargs)

    def step_ended(self, on_step_end: Original, arguments: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        if self.batches and self.batches % self.accumulation and (self.filled or self.plans_too_few):
            epoch, place = divmod(state.global_step, self.steps_in_epoch())
            state.epoch = epoch + place * self.accumulation / self.batches
        return on_step_end(arguments, state, *args, **kwargs)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._inner_training_loop", fill_short_windows)


def fill_short_windows(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer.args.gradient_accumulation_steps == 1:
        return original(trainer, *args, **kwargs)
    epochs = Epochs(trainer, resuming=kwargs.get("resume_from_checkpoint") is not None)
    hooks: list[tuple[Any, str, Original]] = [
        (trainer, "get_train_dataloader", epochs.loader),
        (trainer, "get_batch_samples", epochs.window),
        (trainer, "training_step", epochs.step),
        (trainer.callback_handler, "on_step_end", epochs.step_ended),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, hook in hooks:
            method = getattr(owner, name)
            stack.enter_context(shadowed(owner, name, functools.wraps(method)(functools.partial(hook, method))))
        return original(trainer, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import loops, oracle, resumes

    for batches, stream in oracle.each((5, False), (2, False), (7, False), (6, False), (5, True)):
        loops.uneven_epochs(device, folder, batches=batches, stream=stream).require()
    resumes.uneven_resume(device, folder, stops=(1, 3, 5)).require()
