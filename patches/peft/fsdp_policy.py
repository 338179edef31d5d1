"""peft's FSDP policy looks for a layer class named "" when the model lists no `_no_split_modules`.

From peft 0.19 it joins that list unchecked. It is None in model code that doesn't call `post_init`.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from compatshim import versions
from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed

PATCH = Patch(
    summary="Let LoRA train under FSDP on a model without _no_split_modules.",
    kind="crash",
    when=("peft>=0.5,<0.14 or peft>=0.19", "peft<0.14 or transformers>=5.1"),
    module="peft.utils.other",
    symptom=("Could not find the transformer layer class", "can only join an iterable"),
    errors=(
        "peft/ >> Could not find the transformer layer class",
        "fsdp_auto_wrap_policy >> can only join an iterable",
    ),
    remedy="Set the model's _no_split_modules to the class names of its layers.",
    upstream=("huggingface/peft#2166", "huggingface/peft#2167"),
    needs=("torch>=2.4", "transformers>=4.40", "accelerate"),
    ranks=2,
    harness="fsdp",
)

took_effect = marker(__name__)

LAYER_CLASSES = "FSDP_TRANSFORMER_CLS_TO_WRAP"


def apply(edit: Editor) -> None:
    edit.wrap("fsdp_auto_wrap_policy", without_layer_classes)


def without_layer_classes(original: Original, model: Any) -> Any:
    if versions.holds("peft>=0.14"):
        if getattr(model, "_no_split_modules", ()) is not None:
            return original(model)
        took_effect()
        with shadowed(model, "_no_split_modules", []):
            return original(model)
    if getattr(model, "_no_split_modules", None) or LAYER_CLASSES in os.environ:
        return original(model)
    took_effect()
    os.environ[LAYER_CLASSES] = type(model).__name__  # found, and adds no unit: the root is one anyway
    try:
        return original(model)
    finally:
        del os.environ[LAYER_CLASSES]


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import models, oracle, reentry
    from compatshim.proof.setups import Setup

    setup = Setup("fsdp1", lora=True, flat=True)
    right, model = oracle.plain_loop(setup.model(), reentry.batches(), models.causal_loss), setup.model()
    model.get_base_model()._no_split_modules = None
    trainer = reentry.InOrderTrainer(model, setup.arguments(device, folder, max_steps=reentry.STEPS))
    trainer.train()
    setup.assert_wraps(trainer.model)
    right.assert_matched_by(trainer.model)
