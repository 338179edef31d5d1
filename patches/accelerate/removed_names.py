"""accelerate has renamed or removed some helpers of `accelerate.utils`."""

from __future__ import annotations

from pathlib import Path

from compatshim.patch import Editor, Patch

from .._names import OldNames, installed, moved, value

PATCH = Patch(
    summary="Import the names that accelerate has renamed or removed.",
    kind="crash",
    when=("accelerate>=0.21",),
    module="accelerate",
    symptom="cannot import name",
    errors=("cannot import name '{names:accelerate.*}' from 'accelerate",),
    remedy="Use the present names, such as is_torch_xla_available.",
    upstream=("huggingface/accelerate#3098",),
    also=("accelerate.utils",),
)

NAMES = OldNames(
    "accelerate",
    recent="1.12",
    restored={
        "is_tpu_available": value(lambda check_device=True: moved("accelerate.utils.is_torch_xla_available")()()),
        "is_apex_available": installed("apex"),
        "is_safetensors_available": installed("safetensors"),
        "is_weights_only_available": value(lambda: True),
        "is_(ccl|ipex|msamp|pippy)_available": value(lambda: False),
    },
    replacements={
        ".*RecipeKwargs": "Use TERecipeKwargs or AORecipeKwargs.",
        "prepare_pippy": "Use torch.distributed.pipelining.",
        "shard_checkpoint": "Use huggingface_hub.split_torch_state_dict_into_shards.",
    },
    refused_at_import="$",
)


def apply(edit: Editor) -> None:
    NAMES.serve(edit, PATCH.also)


def reproduce(device: str, folder: Path) -> None:
    from accelerate.utils import is_safetensors_available, is_tpu_available

    assert is_safetensors_available() and not is_tpu_available(check_device=False)
