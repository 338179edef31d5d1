"""Whole epochs, checkpointed LoRA and hand-written loops, each against a plain loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compatshim.proof import models, oracle, setups, training
from compatshim.proof.measurement import Measurement
from compatshim.proof.setups import Setup
from compatshim.proof.training import ACCUMULATION, MICRO_BATCH, Batch, OrderedTrainer, next_token_loss
from compatshim.versions import holds

EPOCHS = 2
HALF_PRECISION_TOLERANCE = 0.05  # bfloat16 rounds the weights by up to 3% of this update


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows: training.Rows) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.rows)


def uneven_epochs(device: str, folder: Path, mode: str = "ddp", batches: int = 5, stream: bool = False) -> Measurement:
    """An epoch ends within an accumulation. Before 4.46 that goes on into the next epoch; since then it ends there."""
    rows = models.dataset(batches * MICRO_BATCH * training.ranks())
    if holds("transformers<4.46"):
        windows = training.windows(rows * EPOCHS)[: EPOCHS * (batches // ACCUMULATION)]
    else:
        windows = training.windows(rows) * EPOCHS
    right = oracle.plain_loop(training.small_llama(), windows, next_token_loss)
    length = {"max_steps": len(windows)} if stream else {"num_train_epochs": EPOCHS}
    arguments = Setup(mode).arguments(device, folder, gradient_accumulation_steps=ACCUMULATION, **length)
    trainer = OrderedTrainer(training.small_llama(), arguments, Stream(rows) if stream else rows)
    trainer.train()
    measured, state = training.compare(trainer.model, right), trainer.state
    if measured.right and not state.global_step == state.max_steps == len(windows):
        return dataclasses.replace(measured, fault=f"it made {state.global_step} of {state.max_steps} planned steps")
    return measured


def lora_with_a_head() -> nn.Module:
    """The trainable head gives the loss a gradient, so adapters that get none raise no error."""
    model = models.with_lora(models.llama(), task_type="CAUSAL_LM")
    model.get_output_embeddings().requires_grad_(True)
    return model


def checkpointed_lora(
    device: str, folder: Path, mode: str = "ddp", input_gradients: bool = False, **settings: Any
) -> Measurement:
    rows = models.dataset(2 * ACCUMULATION * MICRO_BATCH * training.ranks())
    right = oracle.plain_loop(lora_with_a_head(), training.windows(rows), next_token_loss)
    settings.update(max_steps=2, gradient_accumulation_steps=ACCUMULATION, gradient_checkpointing=True)
    arguments, model = Setup(mode).arguments(device, folder, **settings), lora_with_a_head()
    if input_gradients:
        model.enable_input_require_grads()
    OrderedTrainer(model, arguments, rows).train()
    return training.compare(model, right)


def accelerate_loop(device: str, folder: Path, mode: str = "ddp") -> Measurement:
    from accelerate import Accelerator
    from accelerate.utils import DeepSpeedPlugin

    rows = models.features(2 * ACCUMULATION * MICRO_BATCH * training.ranks())
    right = oracle.plain_loop(models.mlp(), rows.chunk(2), models.square_loss)
    setups.start_afresh()
    options: dict[str, Any] = {"cpu": device == "cpu"}
    if mode != "ddp":
        config = setups.zero_config(int(mode[-1]), gradient_accumulation_steps=ACCUMULATION)
        options = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)}
    accelerator, model = Accelerator(gradient_accumulation_steps=ACCUMULATION, **options), models.mlp()
    model, optimizer, loader = accelerator.prepare(
        model, oracle.sgd(model), torch.utils.data.DataLoader(rows, MICRO_BATCH)
    )
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(models.square_loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    return training.compare(model, right)


def deepspeed_loop(device: str, folder: Path, mode: str = "zero2", **config: Any) -> Measurement:
    """The model returns its loss beside its logits, as those of transformers do."""
    setups.start_afresh()
    rows = models.dataset(2 * ACCUMULATION * MICRO_BATCH * training.ranks())
    right = oracle.plain_loop(training.small_llama(), training.windows(rows), next_token_loss)
    engine = setups.engine_for(
        training.small_llama(), int(mode[-1]), gradient_accumulation_steps=ACCUMULATION, **config
    )
    for batch in models.tokens(len(rows)).split(MICRO_BATCH * training.ranks()):
        own = setups.own_share(batch, device)
        engine.backward(engine(input_ids=own, labels=own).loss)
        engine.step()
    return training.compare(engine, right)


def offloaded_loop(device: str, folder: Path, mode: str = "zero2") -> Measurement:
    offload = {"offload_optimizer": {"device": "cpu"}}
    return deepspeed_loop(device, folder, mode, zero=offload, zero_force_ds_cpu_optimizer=False)


def half_precision_loop(
    device: str, folder: Path, mode: str = "zero0", half: str = "bf16", **config: Any
) -> Measurement:
    setups.start_afresh()
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[half]
    rows = models.features(3, ACCUMULATION, training.ranks() * MICRO_BATCH).to(dtype)
    right = oracle.plain_loop(models.mlp().to(dtype).float(), rows.float(), models.square_loss)
    config[half] = {"enabled": True, **({"initial_scale_power": 8} if half == "fp16" else {})}
    engine = setups.engine_for(models.mlp(), int(mode[-1]), gradient_accumulation_steps=ACCUMULATION, **config)
    for batch in rows.flatten(0, 1):
        engine.backward(models.square_loss(engine, setups.own_share(batch, device)))
        engine.step()
    return training.compare(engine, right, HALF_PRECISION_TOLERANCE)
