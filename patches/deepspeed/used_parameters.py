"""From 0.18.3, ZeRO counts the parameters in each backward pass with a helper that torch has only from 2.3."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Patch, marker

PATCH = Patch(
    summary="Train under ZeRO with DeepSpeed 0.18.3 and later before torch 2.3.",
    kind="crash",
    when=("deepspeed>=0.18.3", "torch>=2.1,<2.3"),
    module="torch.autograd.graph",
    symptom="requires internal PyTorch APIs",
    errors=("count_used_parameters_in_backward|requires internal PyTorch APIs",),
    remedy="Upgrade to torch 2.3 or later.",
    upstream=("deepspeedai/DeepSpeed#7756",),
    needs=("accelerate", "peft", "transformers"),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.add("_get_grad_fn_or_grad_acc", node_of)  # DeepSpeed probes for it, so it can't be lent


def node_of(tensor: Any) -> Any:
    """The autograd node that receives the tensor's gradient. A leaf's is found behind any view of it."""
    took_effect()
    if tensor.grad_fn is not None or not tensor.requires_grad:
        return tensor.grad_fn
    with sys.modules["torch"].enable_grad():  # some releases ask from inside the backward pass
        ((accumulator, _),) = tensor.expand_as(tensor).grad_fn.next_functions
    return accumulator


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import workloads

    for kind in ("zero2", "zero3"):
        workloads.check(kind, device, folder)
