"""peft 0.19 imports transformers' tensor-parallel classes whenever an adapter is loaded on several ranks.

Most releases of transformers lack one of them. The step is skipped when no layer is sharded that way.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Load or resume an adapter on several ranks with peft 0.19.",
    kind="crash",
    when=("peft==0.19.*", "transformers<5.1 or transformers>=5.16"),
    module="peft.utils.save_and_load",
    symptom="transformers.integrations.tensor_parallel",
    errors=("peft/ >> transformers.integrations.tensor_parallel",),
    remedy="Upgrade to peft 0.20 or later.",
    upstream=("huggingface/peft#3261",),
    needs=("accelerate", "transformers<5.1 or torch>=2.6"),
    ranks=2,
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("_maybe_shard_state_dict_for_tp", only_if_sharded)


def only_if_sharded(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    if any(getattr(module, "_hf_device_mesh", None) is not None for module in model.modules()):
        original(model, *args, **kwargs)
    else:
        took_effect()


def reproduce(device: str, folder: Path) -> None:
    import torch
    from peft import PeftModel

    from compatshim.proof import models, oracle

    saved, own = models.with_lora(models.llama()).to(device), folder / str(torch.distributed.get_rank())
    saved.save_pretrained(own)
    assert oracle.distance(oracle.weights(PeftModel.from_pretrained(models.llama(), own)), oracle.weights(saved)) == 0
