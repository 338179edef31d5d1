"""Unwrapping takes any compiled submodule to mean that `compile_regions` made the model, and looks for its original."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed

PATCH = Patch(
    summary="Unwrap a model of which only a part is compiled.",
    kind="crash",
    when=("accelerate>=1.7,<1.13",),
    module="accelerate.utils.other",
    symptom="_orig_mod",
    errors=("accelerate/utils/other.py >> _orig_mod",),
    remedy="Upgrade to accelerate 1.13, or compile in place with module.compile().",
    upstream=("huggingface/accelerate#3879", "huggingface/accelerate#3881"),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("extract_model_from_parallel", unwrap_as_uncompiled)


def unwrap_as_uncompiled(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if "_orig_mod" in vars(model) or "_orig_mod" in getattr(model, "_modules", ()):
        return original(model, *args, **kwargs)
    other = sys.modules["accelerate.utils.other"]
    if other.has_compiled_regions(model):
        took_effect()
    with shadowed(other, "has_compiled_regions", lambda module: False):
        return original(model, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    import torch
    from accelerate import Accelerator

    from compatshim.proof import models

    model = models.mlp()
    part = model[2] = torch.compile(model[2], backend="eager")
    assert Accelerator(cpu=device == "cpu").unwrap_model(torch.nn.DataParallel(model)) is model and model[2] is part
