"""A hand-written loop under an Accelerator that should be running a known DeepSpeed config."""

from __future__ import annotations

from typing import Any

from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from compatshim.proof import models, oracle
from compatshim.proof.setups import zero_config

MICRO_BATCH, CLIP = 4, 0.25


def config(stage: int = 1, /, **settings: Any) -> dict[str, Any]:
    """Every value differs from accelerate's default. A setting of None is left out."""
    sizes = {"train_micro_batch_size_per_gpu": MICRO_BATCH, "gradient_accumulation_steps": 2}
    full = zero_config(stage, **{**sizes, "gradient_clipping": CLIP, **settings})
    return {key: value for key, value in full.items() if value is not None}


def loader(*, batch_sampler: bool = False) -> DataLoader:
    rows = list(models.features(32))
    if batch_sampler:
        return DataLoader(rows, batch_sampler=BatchSampler(SequentialSampler(rows), MICRO_BATCH, drop_last=False))
    return DataLoader(rows, batch_size=MICRO_BATCH)


def check(
    accelerator: Any, device: str, *loaders: DataLoader, stage: int = 1, accumulation: int = 2, bf16: bool = False
) -> None:
    data = models.features(2, accumulation, accelerator.num_processes, MICRO_BATCH)
    right, model = oracle.plain_loop(models.mlp(), data, models.square_loss, clip=CLIP), models.mlp()
    engine, optimizer, *_ = accelerator.prepare(model, oracle.sgd(model), *loaders)
    ran = (
        int(engine.zero_optimization_stage()),
        engine.train_micro_batch_size_per_gpu(),
        bool(engine.bfloat16_enabled()),
    )
    assert ran == (stage, MICRO_BATCH, bf16), f"the engine runs another config: stage, micro batch and bf16 are {ran}"
    for rows in data.flatten(0, 1)[:, accelerator.process_index]:
        with accelerator.accumulate():
            accelerator.backward(models.square_loss(engine, rows.to(device, next(model.parameters()).dtype)))
            optimizer.step()
            optimizer.zero_grad()
    right.assert_matched_by(engine, 0.15 if bf16 else 1e-3)
