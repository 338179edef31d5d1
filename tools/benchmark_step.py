"""Run by tools.benchmark: trains a tiny Llama. With "time", it prints a step's cost with compatshim, and a control.

A machine's speed drifts by more than the cost. So two forks, one of them patched, take turns step by step on one core,
and each step is compared with its neighbour. In the control, neither is patched.
"""

from __future__ import annotations

import importlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import compatshim

PAIRS, STEPS, WARM_UP = 12, 70, 10
CASES = {"plain": (True, 1), "accumulating": (True, 2), "control": (False, 1)}  # patched, and the accumulation


def train(steps: int, accumulation: int, between_steps: Callable[[], object]) -> None:
    import torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from compatshim.proof import models

    callback: Any = TrainerCallback()
    callback.on_step_end = lambda *args, **kwargs: between_steps()
    model = models.llama(hidden_size=64, intermediate_size=128)
    data = [
        {"input_ids": row, "labels": row} for row in torch.randint(0, models.VOCABULARY, (8 * steps * accumulation, 64))
    ]
    with tempfile.TemporaryDirectory() as folder:
        quiet: dict[str, Any] = {"save_strategy": "no", "disable_tqdm": True, "report_to": []}
        args = TrainingArguments(folder, max_steps=steps, gradient_accumulation_steps=accumulation, **quiet)
        Trainer(model, args, train_dataset=data, callbacks=[callback]).train()


def take_turns(patched: bool, accumulation: int, other: Any, results: Any) -> None:
    """The clock stops only once the GPU, if there is one, has caught up."""
    import torch

    starts, ends = [], []

    def hand_over() -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
        other.send(None)
        other.recv()
        starts.append(time.perf_counter())

    if patched:
        compatshim.activate()
    other.recv()
    train(STEPS, accumulation, hand_over)
    other.send(None)
    results.send([end - start for start, end in zip(starts, ends[1:])][WARM_UP:])


def compare(patched: bool, accumulation: int, goes_first: bool) -> tuple[float, float]:
    """The ratio, and the seconds of a step without compatshim."""
    context = multiprocessing.get_context("fork")
    ends, results = context.Pipe(), [context.Pipe(duplex=False) for _ in range(2)]
    jobs = zip((patched, False), [accumulation] * 2, ends, (sender for _, sender in results))
    forks = [context.Process(target=take_turns, args=job) for job in jobs]
    ends[goes_first].send(None)
    for fork in forks:
        fork.start()
    measured, bare = (receiver.recv() for receiver, _ in results)
    for fork in forks:
        fork.join()
    return statistics.median(one / other for one, other in zip(measured, bare)), statistics.median(bare)


if __name__ == "__main__":
    if sys.argv[1] == "memory":
        train(30, 1, lambda: None)
    else:
        compatshim.deactivate()
        for module in ("transformers.trainer", "transformers.models.llama.modeling_llama", "torch._dynamo"):
            importlib.import_module(module)  # once, for every fork
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        runs = {name: [compare(*case, bool(turn % 2)) for turn in range(PAIRS)] for name, case in CASES.items()}
        ratios = {name: statistics.median(ratio for ratio, _ in pairs) for name, pairs in runs.items()}
        print(json.dumps({**ratios, "milliseconds": 1000 * statistics.median(step for _, step in runs["plain"])}))
