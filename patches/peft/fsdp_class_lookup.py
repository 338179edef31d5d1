"""peft's FSDP policy calls a static method of accelerate's plugin, which has become a plain function."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Patch, marker

PATCH = Patch(
    summary="Train LoRA under FSDP with a peft older than 0.11 on accelerate 0.30 and later.",
    kind="crash",
    when=("peft<0.11", "accelerate>=0.30"),
    module="accelerate.utils.dataclasses",
    symptom="has no attribute 'get_module_class_from_name'",
    errors=("has no attribute 'get_module_class_from_name'",),
    remedy="Upgrade to peft 0.11 or later.",
    needs=("transformers",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    def look_up(module: Any, name: str) -> Any:
        took_effect()
        return edit.module.get_module_class_from_name(module, name)

    edit.add("FullyShardedDataParallelPlugin.get_module_class_from_name", staticmethod(look_up))


def reproduce(device: str, folder: Path) -> None:
    import os

    from peft.utils.other import fsdp_auto_wrap_policy

    from compatshim.proof import models

    os.environ["FSDP_TRANSFORMER_CLS_TO_WRAP"] = "LlamaDecoderLayer"
    model = models.with_lora(models.llama()).to(device)
    is_a_unit = fsdp_auto_wrap_policy(model)
    units = {type(module).__name__ for module in model.modules() if is_a_unit(module, False, 0)}
    assert units == {"LlamaDecoderLayer", "Linear"}, f"the policy wraps {units}"
