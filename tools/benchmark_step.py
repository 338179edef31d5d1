"""Run by tools.benchmark: trains a tiny Llama, for its "memory", its "instructions" or its "time"."""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import compatshim

WARM_UP, MEMORY_STEPS = 6, 30
UNCOUNTED_STEPS, COUNTED_STEPS = 2, 4  # valgrind takes a quarter of a minute for each
ROUNDS, TIMED_STEPS = 39, 30


def train(steps: int, accumulation: int, after_step: Callable[[int], object]) -> None:
    import torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from compatshim.proof import models

    callback: Any = TrainerCallback()
    callback.on_step_end = lambda args, state, control, **kwargs: after_step(state.global_step)
    model = models.llama(hidden_size=64, intermediate_size=128)
    data = [
        {"input_ids": row, "labels": row} for row in torch.randint(0, models.VOCABULARY, (8 * steps * accumulation, 64))
    ]
    with tempfile.TemporaryDirectory() as folder:
        quiet: dict[str, Any] = {"save_strategy": "no", "disable_tqdm": True, "report_to": []}
        args = TrainingArguments(folder, max_steps=steps, gradient_accumulation_steps=accumulation, **quiet)
        Trainer(model, args, train_dataset=data, callbacks=[callback]).train()


def show_the_count(step: int) -> None:
    """valgrind prints its count when a process ends, and a fork starts with its parent's."""
    if step in (UNCOUNTED_STEPS, UNCOUNTED_STEPS + COUNTED_STEPS):
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)


def step_seconds(patched: bool) -> float:
    """The median step of a short run. The clock is read only once the GPU, if there is one, has caught up."""
    import torch

    ends = []

    def read_the_clock(step: int) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    compatshim.activate()  # for every run, so that the patches' own memory is no difference between them
    if not patched:
        compatshim.deactivate()
    train(WARM_UP + TIMED_STEPS, 1, read_the_clock)
    compatshim.deactivate()
    return statistics.median(end - start for start, end in zip(ends[WARM_UP - 1 :], ends[WARM_UP:]))


def take_turns() -> dict[str, list[float]]:
    """A machine's speed drifts by more than the cost, so many short runs alternate, in an order that rotates."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    seconds: dict[str, list[float]] = {"patched": [], "bare": [], "control": []}
    names = list(seconds)
    for turn in range(ROUNDS):
        for name in names[turn % 3 :] + names[: turn % 3]:
            seconds[name].append(step_seconds(patched=name == "patched"))
    return seconds


if __name__ == "__main__":
    if sys.argv[1] == "memory":
        train(MEMORY_STEPS, 1, lambda step: None)
    elif sys.argv[1] == "instructions":
        for accumulation in (1, 2):
            train(UNCOUNTED_STEPS + COUNTED_STEPS, accumulation, show_the_count)
    else:
        print(json.dumps(take_turns()))
