"""A ZeRO run that moves from two ranks to one and back, against a plain loop."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compatshim.proof import models, oracle, resumes, setups, tampering, training
from compatshim.proof.launch import Job, launch
from compatshim.versions import holds

STAGES = (2, 3) if holds("deepspeed>=0.18") else (2,)  # earlier converters know one group under ZeRO-3


def model_and_optimizer() -> tuple[nn.Module, torch.optim.Optimizer]:
    """Two groups with their own settings, and a buffer that counts the steps."""
    model = models.mlp()
    model.register_buffer("calls", torch.zeros(1))
    model.register_forward_pre_hook(lambda module, _: (module.calls.add_(1), None)[1])
    groups = [{"params": model[0].parameters(), "weight_decay": 0.5}, {"params": model[2].parameters(), "lr": 0.03}]
    return model, torch.optim.AdamW(groups, 0.01, weight_decay=0.0)


def train(stage: int, steps: range, device: str, folder: Path) -> Any:
    import deepspeed

    model, optimizer = model_and_optimizer()
    config = setups.zero_config(stage, train_micro_batch_size_per_gpu=4 // training.ranks())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if steps.start:
        source = folder / f"{stage}-{steps.start}"
        before = tampering.contents(source)
        engine.load_checkpoint(str(source))
        assert tampering.contents(source) == before, "the original checkpoint was changed"
    resumes.step_through(engine, steps, device)
    engine.save_checkpoint(str(folder / f"{stage}-{steps.stop}"))
    return engine


def on_one_rank(device: str, scratch: Path) -> None:
    for stage in STAGES:
        train(stage, range(1, 3), device, Path(os.environ["CHECKPOINTS"]))


def check(device: str, folder: Path) -> None:
    for stage in STAGES:
        train(stage, range(1), device, folder)
    if torch.distributed.get_rank() == 0:
        variables = {name: value for name, value in os.environ.items() if name.startswith("COMPATSHIM")}
        job = Job(f"{__name__}:on_one_rank", device, ranks=1, harness="deepspeed")
        outcome = launch(job, {**variables, "CHECKPOINTS": str(folder)}, timeout=80)
        assert outcome.passed, f"{outcome.error}\n{outcome.output[-2000:]}"
    training.wait_for_all()
    model, optimizer = model_and_optimizer()
    start = oracle.weights(model)
    for batch in models.features(4, 4):
        models.square_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    right = oracle.PlainRun(start, oracle.weights(model), [])
    for stage in oracle.each(*STAGES):
        right.assert_matched_by(train(stage, range(3, 4), device, folder), tolerance=1e-5)
    training.wait_for_all()
    assert not list(folder.glob(".resharding-*")), "the converted copy was left behind"
