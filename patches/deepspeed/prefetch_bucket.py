"""Older transformers and accelerate fill in an "auto" prefetch bucket with `0.9 * hidden_size ** 2`, a fraction.

DeepSpeed rounded it down until 0.15, whose validation refuses it. Only that one value is rounded again.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary='Start ZeRO-3 with an "auto" stage3_prefetch_bucket_size.',
    kind="crash",
    when=("deepspeed>=0.15", "transformers<4.45 or accelerate<0.31"),
    module="deepspeed.runtime.zero.config",
    symptom="validation error for DeepSpeedZeroConfig",
    errors=("validation errors? for DeepSpeedZeroConfig ... stage3_prefetch_bucket_size",),
    remedy="Upgrade to transformers 4.45 and accelerate 0.31, or set the size to a whole number.",
    upstream=("deepspeedai/DeepSpeed#6525", "huggingface/accelerate#2814"),
    needs=("accelerate", "peft", "transformers"),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)

SIZE = "stage3_prefetch_bucket_size"


def apply(edit: Editor) -> None:
    edit.wrap("get_zero_config", round_down)


def round_down(original: Original, param_dict: dict[str, Any]) -> Any:
    zero = param_dict.get("zero_optimization")
    if isinstance(zero, dict) and isinstance(zero.get(SIZE), float) and zero[SIZE] >= 1:
        if zero[SIZE] % 1:
            took_effect()
        param_dict = {**param_dict, "zero_optimization": {**zero, SIZE: int(zero[SIZE])}}
    return original(param_dict)


def reproduce(device: str, folder: Path) -> None:
    import torch
    from accelerate import Accelerator, DeepSpeedPlugin

    from compatshim.proof import models, oracle, workloads
    from compatshim.proof.setups import engine_for, start_afresh, zero_config

    workloads.check("zero3", device, folder)

    start_afresh()  # without a Trainer, it is accelerate that fills in the size
    config = zero_config(3, zero={SIZE: "auto"}, gradient_accumulation_steps=1)
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False))
    model = models.llama()
    engine = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))[0]
    assert engine.zero_prefetch_bucket_size() == int(0.9 * model.config.hidden_size**2)

    if PATCH.in_range:
        with oracle.stopped("validation error", "reduce_bucket_size"):
            engine_for(models.mlp(), 3, zero={"reduce_bucket_size": 100.5})
