"""Until transformers 4.34 and peft 0.6, weights were saved as `.bin` files, which scripts open by name."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim import callers, era
from compatshim.patch import Editor, Original, Patch, announcer

from .._defaults import change_defaults

PATCH = Patch(
    summary="Save .bin files by default, as the script's own transformers did.",
    kind="legacy",
    when=("transformers>=4.35",),
    written_for="transformers<4.35",
    module="transformers.training_args",
    symptom="No such file or directory",
    remedy="Open the safetensors files instead.",
    upstream=("huggingface/transformers#27064",),
    also=("transformers.modeling_utils", "peft.peft_model"),
    needs=("accelerate",),
)

say = announcer(__name__)
SAID = "weights are saved as .bin files, as in the release that the script was written for."


def apply(edit: Editor) -> None:
    change_defaults(edit, "TrainingArguments", {"save_safetensors": False})
    edit.wrap("TrainingArguments.__post_init__", default_to_bin)
    edit.also(PATCH.also[0], lambda there: there.wrap("PreTrainedModel.save_pretrained", save_as_bin))
    if not era.declared("peft>=0.7"):
        edit.also(PATCH.also[1], lambda there: there.wrap("PeftModel.save_pretrained", save_as_bin))


def default_to_bin(original: Original, args: Any) -> None:
    if not vars(args).setdefault("save_safetensors", False):
        say(SAID)
    original(args)


def save_as_bin(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 2 and "safe_serialization" not in kwargs and callers.is_script():  # Trainer goes by its arguments
        say(SAID)
        kwargs["safe_serialization"] = False
    return original(model, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    import torch
    from transformers import Trainer, TrainingArguments

    from compatshim.proof import models

    model = models.llama()
    args = TrainingArguments(str(folder), use_cpu=device == "cpu", max_steps=1, save_steps=1, report_to=[])
    Trainer(model, args, train_dataset=models.dataset(8)).train()
    model.save_pretrained(folder / "final")
    for name in ("checkpoint-1", "final"):
        saved = torch.load(folder / name / "pytorch_model.bin", map_location=device, weights_only=True)
        assert torch.equal(saved["lm_head.weight"], model.lm_head.weight)
