"""Run by tools.benchmark: trains a tiny Llama. With "time", it prints ratios of steps with compatshim to without."""

from __future__ import annotations

import json
import sys
import tempfile
import time
from typing import Any

import compatshim

ROUNDS, STEPS = 25, 30


def fastest_step() -> float:
    """Processor seconds. Other work on the machine only ever adds to a step, so the fastest is the truest."""
    import torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from compatshim.proof import models

    ends: list[float] = []
    clock: Any = TrainerCallback()
    clock.on_step_end = lambda *args, **kwargs: ends.append(time.process_time())
    rows = torch.randint(0, models.VOCABULARY, (8 * STEPS, 64))
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(folder, max_steps=STEPS, save_strategy="no", disable_tqdm=True, report_to=[])
        model, data = models.llama(hidden_size=64, intermediate_size=128), [{"input_ids": r, "labels": r} for r in rows]
        Trainer(model, args, train_dataset=data, callbacks=[clock]).train()
    return min(later - earlier for earlier, later in zip(ends, ends[1:]))


def ratio() -> float:
    compatshim.deactivate()
    bare = fastest_step()
    compatshim.activate()
    return fastest_step() / bare


if __name__ == "__main__":
    fastest_step()
    if sys.argv[1] == "time":
        print(json.dumps([ratio() for _ in range(ROUNDS)]))
