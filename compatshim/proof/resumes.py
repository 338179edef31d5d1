"""Runs that stop and resume, each against the uninterrupted run. Adam, a schedule, noise and a shuffle take part."""

from __future__ import annotations

import math
import random
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import nn

from compatshim.proof import models, oracle, setups, training
from compatshim.proof.measurement import RESUME_TOLERANCE, Measurement
from compatshim.proof.setups import Setup
from compatshim.proof.training import MICRO_BATCH, QuietTrainer


def add_noise(module: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
    """Draws from Python's, NumPy's and torch's generator."""
    return nn.functional.dropout(output, 0.1) * (0.9 + 0.1 * random.random() + 0.1 * numpy.random.rand())


def noisy(model: nn.Module) -> nn.Module:
    model.get_output_embeddings().register_forward_hook(add_noise)
    return model


def noisy_llama() -> nn.Module:
    return noisy(training.small_llama())


def small_mixtral(**config: Any) -> nn.Module:
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": models.VOCABULARY, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 8, "use_cache": False}
    return MixtralForCausalLM(MixtralConfig(**{**sizes, **heads, "num_local_experts": 3, **config}))


def loaded_mixtral(**config: Any) -> nn.Module:
    """Loaded from disk, as a downloaded model is."""
    model = small_mixtral(**config)
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        return type(model).from_pretrained(saved)


def small_llava() -> nn.Module:
    from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = CLIPVisionConfig(**sizes, image_size=4, patch_size=2)
    return LlavaForConditionalGeneration(LlavaConfig(vision_config=vision, text_config=training.small_llama().config))


def trainer_for(device: str, folder: Path, mode: str, model: Callable[[], nn.Module], rows: int, **given: Any) -> Any:
    schedule = {"optim": "adamw_torch", "learning_rate": 0.01, "lr_scheduler_type": "linear"}
    settings = {**schedule, "save_strategy": "steps", "save_steps": 1, **given}
    arguments = Setup(mode).arguments(device, folder, **settings)
    return QuietTrainer(model(), arguments, models.dataset(rows * training.ranks()))


def trainer_resume(
    device: str,
    folder: Path,
    mode: str = "ddp",
    model: Callable[[], nn.Module] = noisy_llama,
    batches: int = 3,
    stops: Sequence[int] = (4,),
    tamper: Callable[[Path], object] | None = None,
    resumed_with: dict[str, Any] | None = None,
    tolerance: float = RESUME_TOLERANCE,
    **settings: Any,
) -> Measurement:
    """By default it stops in the second of three epochs. The result is the worst over `stops`."""
    settings = {"max_steps": 7, "save_steps": stops[0] if len(stops) == 1 else 1, **settings}
    whole = trainer_for(device, folder, mode, model, batches * MICRO_BATCH, **settings)
    start = oracle.weights(whole.model)
    whole.train()
    right, results = oracle.PlainRun(start, oracle.weights(whole.model), []), []
    settings.update(resumed_with or {}, save_strategy="no")
    for stop in stops:
        checkpoint = folder / f"checkpoint-{stop}"
        training.wait_for_all()
        if tamper is not None:
            tamper(checkpoint)
        resumed = trainer_for(device, folder, mode, model, batches * MICRO_BATCH, **settings)
        resumed.train(resume_from_checkpoint=str(checkpoint))
        results.append(against_uninterrupted(resumed.model, right, tolerance))
    return max(results, key=lambda result: (not result.right, result.error))


def uneven_resume(device: str, folder: Path, mode: str = "ddp", stops: Sequence[int] = (4,)) -> Measurement:
    return trainer_resume(device, folder, mode, batches=5, stops=stops, gradient_accumulation_steps=2)


def accelerate_resume(
    device: str, folder: Path, tamper: Callable[[Path], object] | None = None, cosine: Callable[[float], Any] = math.cos
) -> Measurement:
    from accelerate import Accelerator
    from accelerate.utils import set_seed

    def train(steps: range) -> nn.Module:
        setups.start_afresh()
        accelerator, model = Accelerator(cpu=device == "cpu"), noisy(training.small_llama(tie_word_embeddings=True))
        set_seed(steps.start)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: cosine(step / 10))
        model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
        if steps.start:
            accelerator.load_state(str(folder))
        for step in steps:
            accelerator.backward(models.causal_loss(model, models.tokens(8).chunk(4)[step].to(accelerator.device)))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if step == 1:
                accelerator.save_state(str(folder))
                training.wait_for_all()
        return model

    start = oracle.weights(training.small_llama(tie_word_embeddings=True))
    right = oracle.PlainRun(start, oracle.weights(train(range(4))), [])
    if tamper is not None:
        tamper(folder)
    return against_uninterrupted(train(range(2, 4)), right)


def adam_engine(stage: int, model: nn.Module, **config: Any) -> Any:
    import deepspeed

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=setups.zero_config(stage, **config))[0]


def step_through(engine: Any, steps: range, device: str) -> None:
    """The batches are the same on any number of ranks."""
    for step in steps:
        engine.backward(models.square_loss(engine, setups.own_share(models.features(4, 4)[step], device)))
        engine.step()


def deepspeed_resume(device: str, folder: Path, mode: str = "zero2") -> Measurement:
    setups.start_afresh()
    whole = adam_engine(int(mode[-1]), models.mlp())
    step_through(whole, range(2), device)
    whole.save_checkpoint(str(folder))
    step_through(whole, range(2, 4), device)
    right = oracle.PlainRun(oracle.weights(models.mlp()), oracle.weights(whole), [])
    resumed = adam_engine(int(mode[-1]), models.mlp())
    resumed.load_checkpoint(str(folder))
    step_through(resumed, range(2, 4), device)
    return against_uninterrupted(resumed, right)


def against_uninterrupted(model: nn.Module, right: oracle.PlainRun, tolerance: float = RESUME_TOLERANCE) -> Measurement:
    return training.compare(model, right, tolerance, "the uninterrupted run's")
