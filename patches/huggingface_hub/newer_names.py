"""accelerate and peft import names that are newer than the huggingface_hub they accept and transformers 4.34 needs.

The errors are found in their older home. The function that splits a checkpoint becomes a placeholder, which stops
`Accelerator.save_model` with the release that it needs.
"""

from __future__ import annotations

from pathlib import Path

from compatshim import versions
from compatshim.patch import Editor, Patch

from .._lending import Loans, placeholders, taken_from

PATCH = Patch(
    summary="Import a newer accelerate or peft beside an old huggingface_hub.",
    kind="crash",
    when=("huggingface_hub<0.23", "huggingface_hub<0.21 or peft>=0.13", "accelerate>=0.32 or peft>=0.13"),
    module="huggingface_hub",
    symptom=("cannot import name 'split_torch_state_dict_into_shards'", "huggingface_hub.errors"),
    errors=("cannot import name 'split_torch_state_dict_into_shards'|No module named 'huggingface_hub.errors'",),
    remedy="Upgrade to huggingface_hub 0.23 or later.",
    upstream=("mlflow/mlflow#12582",),
    also=("huggingface_hub.errors",),
    needs=("accelerate", "peft", "transformers"),
)

LOANS = Loans(
    ("accelerate", "peft"),
    {
        "huggingface_hub.errors.HFValidationError": taken_from("huggingface_hub.utils", "HFValidationError"),
        **placeholders({"huggingface_hub.split_torch_state_dict_into_shards": "0.21"}),
    },
)


def apply(edit: Editor) -> None:
    LOANS.offer(edit, PATCH.also)
    edit.alias_module("huggingface_hub.errors", "huggingface_hub.utils")


def reproduce(device: str, folder: Path) -> None:
    from accelerate import Accelerator

    from compatshim.proof import models, oracle, workloads

    workloads.check("trainer", device, folder)
    if versions.holds("huggingface_hub<0.21") and versions.holds("accelerate>=0.32"):
        with oracle.stopped("is really needed", 'pip install "huggingface_hub>=0.21"'):
            Accelerator(cpu=device == "cpu").save_model(models.mlp(), folder)
