"""Before 4.46 an accumulation runs on into the next epoch, but a resume assumes that each epoch ends on a step.

If the batches of an epoch are no multiple of the accumulation, the run resumes too far on, and skips batches.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

from .._shadow import shadowed

PATCH = Patch(
    summary="Resume at the right batch when accumulations run across epochs.",
    kind="silent",
    when=("transformers>=4.31,<4.46",),
    module="transformers.trainer",
    symptom="times the uninterrupted run's",
    remedy="Make the batches of an epoch a multiple of gradient_accumulation_steps.",
    needs=("accelerate",),
)

say = announcer(__name__)


class Position(int):
    """A step count that gives the true answers to Trainer's `step // n` and `step % n * accumulation`."""

    epoch: int
    batch: int

    def __floordiv__(self, steps_in_epoch: int) -> int:
        return self.epoch

    def __mod__(self, steps_in_epoch: int) -> int:
        return Batches(self.batch)


class Batches(int):
    def __mul__(self, accumulation: int) -> int:
        return int(self)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._inner_training_loop", resume_where_it_stopped)


def resume_where_it_stopped(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    accumulation = trainer.args.gradient_accumulation_steps
    if kwargs.get("resume_from_checkpoint") is None or accumulation == 1 or trainer.args.ignore_data_skip:
        return original(trainer, *args, **kwargs)
    state_class, handler, batches = type(trainer.state), trainer.callback_handler, 0
    get_loader, load_state, begin = trainer.get_train_dataloader, state_class.load_from_json, handler.on_train_begin

    def measured_loader() -> Any:
        nonlocal batches
        loader = get_loader()
        with contextlib.suppress(TypeError):  # a stream
            batches = len(loader)
        return loader

    def placed_state(path: str) -> Any:
        state = load_state(path)
        if batches > accumulation and batches % accumulation:
            position = state.global_step = Position(state.global_step)
            position.epoch, position.batch = divmod(int(position) * accumulation, batches)
            if position * accumulation >= batches - batches % accumulation:
                say(f"the run resumes where it stopped, at batch {position.batch} of epoch {position.epoch}.")
        return state

    def begin_with_a_plain_count(arguments: Any, state: Any, control: Any) -> Any:
        stack.close()
        state.global_step = trainer._globalstep_last_logged = int(state.global_step)
        return begin(arguments, state, control)

    with contextlib.ExitStack() as stack, shadowed(handler, "on_train_begin", begin_with_a_plain_count):
        stack.callback(setattr, state_class, "load_from_json", vars(state_class)["load_from_json"])
        state_class.load_from_json = staticmethod(placed_state)
        with shadowed(trainer, "get_train_dataloader", measured_loader):
            return original(trainer, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import resumes

    resumes.uneven_resume(device, folder, stops=(1, 2, 3, 5, 6)).require()
