"""Some releases of DeepSpeed use names of torch 2.4 as they are imported, and accept any torch from 2.0.

accelerate imports DeepSpeed whenever it is installed, so this also stops scripts that never use it. The autocast
decorators are the older ones. The custom operators serve only compiled sequence parallelism, and raise if it is used.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch

from .._lending import Loans, placeholder, placeholders

PATCH = Patch(
    summary="Import DeepSpeed 0.18.7 to 0.19.5 before torch 2.4.",
    kind="crash",
    when=("deepspeed>=0.18.7,<0.19.6", "torch<2.4"),
    module="torch",
    symptom=("has no attribute 'custom_op'", "has no attribute 'custom_fwd'"),
    errors=(r"deepspeed/ >> module 'torch.\w+' has no attribute 'custom_(op|fwd|bwd)'",),
    remedy="Upgrade to torch 2.4 or DeepSpeed 0.19.8.",
    upstream=("deepspeedai/DeepSpeed#7920",),
    also=("torch._subclasses.fake_tensor", "torch.amp", "torch.library", "torch.utils._sympy.functions"),
    needs=("accelerate", "peft", "transformers", "deepspeed<0.19.6 or deepspeed>=0.19.8 or torch>=2.4"),
    ranks=2,
    harness="deepspeed",
)


def for_cuda_only(name: str) -> Callable[[], object]:
    def decorate(function: Original, *, device_type: str) -> Any:
        return getattr(sys.modules["torch"].cuda.amp, name)(function) if device_type == "cuda" else function

    return lambda: decorate


def autocast_dtype(device_type: str) -> Any:
    return getattr(sys.modules["torch"], f"get_autocast_{device_type.replace('cuda', 'gpu')}_dtype")()


def register_nothing(*args: Any, **kwargs: Any) -> Callable[[Original], object]:
    return lambda function: placeholder("torch.library.custom_op", "2.4")()


REGISTRARS = ("custom_op", "register_fake", "register_autograd")
LOANS = Loans(
    ("deepspeed",),
    {
        "torch.get_autocast_dtype": lambda: autocast_dtype,
        **{f"torch.amp.{name}": for_cuda_only(name) for name in ("custom_fwd", "custom_bwd")},
        **{f"torch.library.{name}": lambda: register_nothing for name in REGISTRARS},
        **placeholders(
            {"torch._subclasses.fake_tensor.maybe_get_fake_mode": "2.4", "torch.utils._sympy.functions.FloorDiv": "2.4"}
        ),
    },
)


def apply(edit: Editor) -> None:
    LOANS.offer(edit, PATCH.also)


def reproduce(device: str, folder: Path) -> None:
    import torch

    from compatshim.proof import workloads

    workloads.check("zero3", device, folder)  # the stage whose linear layers have the decorators
    assert not (PATCH.in_range and hasattr(torch.library, "custom_op")), "a probe takes this torch for a newer one"
