"""DDPOTrainer and AlignPropTrainer wrap the U-Net in DDP but call the bare one, so the ranks never share gradients."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

from ._diffusion import wrap_both

PATCH = Patch(
    summary="Average DDPO's and AlignProp's gradients over the ranks.",
    kind="silent",
    when=("trl>=0.5,<0.24",),
    module="trl",
    also=("trl.trainer.alignprop_trainer", "trl.trainer.ddpo_trainer"),
    symptom="the update differs",
    remedy="Run these trainers in one process, or under DeepSpeed.",
    cost="Under DDP only: an all-reduce of the trainable gradients at each update, as DDP itself would make.",
    needs=("diffusers", "peft", "trl>=0.9.4,<0.24"),
    ranks=2,
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    wrap_both(edit, __init__=average_after_backward)


def average_after_backward(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    import torch

    original(trainer, *args, **kwargs)
    accelerator, backward = trainer.accelerator, trainer.accelerator.backward
    if accelerator.num_processes == 1 or not accelerator.distributed_type.startswith("MULTI_"):
        return
    trained = [p for group in trainer.optimizer.param_groups for p in group["params"] if p.requires_grad]

    def backward_and_average(*args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        if accelerator.sync_gradients:
            gradients = [p.grad.div_(accelerator.num_processes) for p in trained if p.grad is not None]
            for work in [torch.distributed.all_reduce(gradient, async_op=True) for gradient in gradients]:
                work.wait()

    accelerator.backward = backward_and_average
    say(f"{type(trainer).__name__} bypasses DDP, so its gradients are averaged over the ranks after backward.")


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import diffusion
    from compatshim.proof.oracle import each

    for kind in each("DDPO", "AlignProp"):
        diffusion.train_and_check(diffusion.trainer(kind, folder / kind, accelerator_kwargs={"cpu": device == "cpu"}))
