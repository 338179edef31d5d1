"""For a model that is not a `PreTrainedModel`, Trainer hands the raw state dict to safetensors.

That refuses tied weights and views, so the run ends at its first checkpoint. Each name now gets a tensor of its own,
and the file loads strictly.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed

PATCH = Patch(
    summary="Checkpoint a plain nn.Module that has tied weights.",
    kind="crash",
    when=("transformers>=4.30", "torch>=2.0"),
    module="transformers.trainer",
    symptom="Some tensors share memory",
    errors=("transformers/trainer.py >> RuntimeError ... Some tensors share memory",),
    remedy="Make the model a PreTrainedModel that declares its tied weights.",
    upstream=("huggingface/trl#5150",),
    cost="A tied weight is copied to the CPU while it is saved, and is in the file twice.",
    needs=("accelerate", "transformers>=4.35"),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._save", save_copies)


def save_copies(original: Original, *args: Any, **kwargs: Any) -> Any:
    writer = sys.modules.get("safetensors.torch")
    if writer is None:
        return original(*args, **kwargs)
    save_file = writer.save_file
    with shadowed(writer, "save_file", lambda tensors, *rest, **options: save_file(apart(tensors), *rest, **options)):
        return original(*args, **kwargs)


def apart(tensors: dict[str, Any]) -> dict[str, Any]:
    separate, seen = {}, set()
    for name, tensor in tensors.items():
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            storage = (tensor.device, tensor.untyped_storage().data_ptr())
            if storage in seen or not tensor.is_contiguous():
                took_effect()
                tensor = tensor.detach().to("cpu", copy=True).contiguous()
            seen.add(storage)
        separate[name] = tensor
    return separate


def reproduce(device: str, folder: Path) -> None:
    from safetensors.torch import load_file

    from compatshim.proof import resumes, training

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = training.small_llama(tie_word_embeddings=True)
            self.register_buffer("transposed", torch.arange(6.0).view(2, 3).t())

        def forward(self, input_ids: Any, labels: Any) -> Any:
            return {"loss": self.inner(input_ids=input_ids, labels=labels).loss}

    resumes.trainer_resume(device, folder, model=Wrapper, stops=[1], max_steps=2).require()
    Wrapper().load_state_dict(load_file(folder / "checkpoint-1/model.safetensors"), strict=True)
