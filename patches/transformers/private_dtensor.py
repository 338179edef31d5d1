"""To save any model, transformers 4.52 asks whether each weight is a `DTensor`, which is private before torch 2.5."""

from __future__ import annotations

import sys
from pathlib import Path

from compatshim.patch import Editor, Patch, marker

from .._lending import Loans

PATCH = Patch(
    summary="Save a model with transformers 4.52 before torch 2.5.",
    kind="crash",
    when=("transformers==4.52.*", "torch<2.5"),
    module="transformers.modeling_utils",
    symptom="cannot import name 'DTensor'",
    errors=("cannot import name 'DTensor' from 'torch.distributed.tensor'",),
    remedy="Upgrade to transformers 4.53 or torch 2.5.",
    upstream=("huggingface/transformers#38639",),
    also=("torch.distributed.tensor",),
    needs=("accelerate",),
)

took_effect = marker(__name__)


class LikeThePrivateClass(type):
    def __instancecheck__(cls, value: object) -> bool:
        took_effect()
        home = sys.modules.get("torch.distributed._tensor")  # nothing is an instance before this is imported
        return isinstance(value, getattr(home, "DTensor", ()))


class DTensor(metaclass=LikeThePrivateClass):
    """Only for `isinstance`."""


LOANS = Loans(("transformers",), {"torch.distributed.tensor.DTensor": lambda: DTensor})


def apply(edit: Editor) -> None:
    edit.add("DTensor", DTensor)
    edit.also("torch.distributed.tensor", LOANS.offer)


def reproduce(device: str, folder: Path) -> None:
    from transformers import LlamaForCausalLM

    from compatshim.proof import models, oracle

    saved = models.llama(tie_word_embeddings=True).to(device)
    saved.save_pretrained(folder)
    loaded = LlamaForCausalLM.from_pretrained(folder)
    assert oracle.distance(oracle.weights(loaded), oracle.weights(saved)) == 0
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
