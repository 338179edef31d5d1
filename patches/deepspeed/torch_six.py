"""torch 2 dropped `torch._six`, from which DeepSpeed imports `inf`.

accelerate imports DeepSpeed whenever it is installed, so this also stops scripts that never use it. The module exists
only during DeepSpeed's import statement, because other packages look for it to detect an old torch.
"""

from __future__ import annotations

import math
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from compatshim.patch import Editor, Patch

from .._lending import is_needed_by

PATCH = Patch(
    summary="Import a DeepSpeed older than 0.8.2 on torch 2.",
    kind="crash",
    when=("deepspeed<0.8.2", "torch>=2"),
    module="torch",
    symptom="No module named 'torch._six'",
    errors=("deepspeed/ >> No module named 'torch._six'",),
    remedy="Upgrade to DeepSpeed 0.8.2 or later.",
    upstream=("deepspeedai/DeepSpeed#2845",),
    needs=("accelerate",),
)

SIX = "torch._six"


def apply(edit: Editor) -> None:
    edit.add_finder(SIX, Six())


class Six:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == SIX and is_needed_by("deepspeed") else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = give_and_vanish


def give_and_vanish(name: str) -> float:
    if name != "inf":
        raise AttributeError(f"module '{SIX}' has no attribute '{name}'")
    sys.modules.pop(SIX, None)
    vars(sys.modules["torch"]).pop("_six", None)
    return math.inf


def reproduce(device: str, folder: Path) -> None:
    import importlib.util

    import torch
    from accelerate import Accelerator

    from compatshim.proof import models

    model = models.mlp()
    assert Accelerator(cpu=device == "cpu").unwrap_model(model) is model
    for module in ("utils", "zero.stage3", "zero.stage_1_and_2"):
        assert importlib.import_module(f"deepspeed.runtime.{module}").inf == torch.inf
    assert not importlib.util.find_spec(SIX) and not hasattr(torch, "_six"), "a probe takes torch 2 for torch 1"
