"""peft has renamed `prepare_model_for_int8_training`, and moved many names out of `peft.mapping` and its tuners."""

from __future__ import annotations

from pathlib import Path

from compatshim.patch import Editor, Patch

from .._names import OldNames, installed, moved

PATCH = Patch(
    summary="Import the names that peft has moved, renamed or removed.",
    kind="crash",
    when=("peft>=0.5",),
    module="peft",
    symptom=("cannot import name 'prepare_model_for_int8_training'", "cannot import name 'PeftType'"),
    errors=("cannot import name '{names:peft.*}' from 'peft",),
    remedy="Use prepare_model_for_kbit_training, and import the rest from peft itself.",
    upstream=("huggingface/peft#1583",),
    also=("peft.mapping", "peft.tuners.lora", "peft.utils", "peft.utils.other"),
    needs=("transformers",),
)

NAMES = OldNames(
    "peft",
    recent="0.18",
    restored={
        "prepare_model_for_int8_training": moved("peft.prepare_model_for_kbit_training"),
        "is_auto_gptq_available": installed("auto_gptq"),
    },
    homes=("peft", "peft.utils", "peft.tuners.tuners_utils"),
    replacements={"Bone.*": "Use MissConfig, its successor.", "mark_only_lora_as_trainable": "get_peft_model does it."},
    refused_at_import=r"peft\.\w+$",
)


def apply(edit: Editor) -> None:
    NAMES.serve(edit, PATCH.also)


def reproduce(device: str, folder: Path) -> None:
    import torch
    from peft import prepare_model_for_int8_training
    from peft.tuners.lora import PeftType

    from compatshim.proof import models

    model = prepare_model_for_int8_training(models.llama().to(device, torch.float16), use_gradient_checkpointing=False)
    assert {(parameter.dtype, parameter.requires_grad) for parameter in model.parameters()} == {(torch.float32, False)}
    assert PeftType.LORA == "LORA"
