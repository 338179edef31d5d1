"""Trainer passes `keep_torch_compile` to `unwrap_model`, which has it only from accelerate 1.3."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Accept unwrap_model(keep_torch_compile=...) before accelerate 1.3.",
    kind="crash",
    when=("accelerate<1.3", "transformers>=4.52"),
    module="accelerate.accelerator",
    symptom="unexpected keyword argument 'keep_torch_compile'",
    errors=("unexpected keyword argument 'keep_torch_compile'",),
    remedy="Upgrade to accelerate 1.3 or later.",
    upstream=("hiyouga/LlamaFactory#8451",),
    needs=("peft",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Accelerator.unwrap_model", unwrap)


def unwrap(
    original: Original, accelerator: Any, model: Any, *args: Any, keep_torch_compile: bool = True, **kwargs: Any
) -> Any:
    if keep_torch_compile:
        return original(accelerator, model, *args, **kwargs)
    took_effect()
    # Stripped first: given a compiled model, the original takes DDP out of it for good. DDP may also be outermost.
    return uncompiled(original(accelerator, uncompiled(model), *args, **kwargs))


def uncompiled(model: Any) -> Any:
    from accelerate.utils.other import is_compiled_module

    return model._orig_mod if is_compiled_module(model) else model


def reproduce(device: str, folder: Path) -> None:
    import torch
    from accelerate import Accelerator

    from compatshim.proof import models, workloads

    workloads.check("trainer", device, folder)
    if not PATCH.in_range:
        return

    accelerator, model = Accelerator(cpu=device == "cpu"), models.mlp()
    parallel = torch.nn.DataParallel(model)
    compiled = torch.compile(parallel, backend="eager")
    assert accelerator.unwrap_model(compiled, keep_torch_compile=False) is model, "the model is still wrapped"
    assert compiled._orig_mod is parallel, "unwrapping changed the model that trains"
    assert accelerator.unwrap_model(compiled) is compiled
