"""The functions of `masking_utils` have renamed `input_embeds`, and lost `cache_position`, which the cache implies.

Model code from mid-2025 on calls them with both.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from compatshim import versions
from compatshim.patch import Editor, Original, Patch, marker

PATCH = Patch(
    summary="Accept input_embeds and cache_position in create_causal_mask and its like.",
    kind="crash",
    when=("transformers>=5.4",),
    module="transformers.masking_utils",
    symptom=("unexpected keyword argument 'input_embeds'", "to 4 positional arguments but 5"),
    errors=(
        r"create_\w+\(\) got an unexpected keyword argument '(input_embeds|cache_position)'",
        r"create_\w*causal_mask\(\) takes from 3 to 4 positional",
    ),
    remedy="Pass inputs_embeds, and no cache_position.",
    upstream=("huggingface/transformers#45884", "generative-computing/granite-switch#86"),
)

took_effect = marker(__name__)
BOTH_ARE_GONE = versions.holds("transformers>=5.9")  # until then, only calls by position fail
CAUSAL = ("causal_mask", "sliding_window_causal_mask", "chunked_causal_mask", "masks_for_generate")


def apply(edit: Editor) -> None:
    for name in (*CAUSAL, "bidirectional_mask", "bidirectional_sliding_window_mask"):
        edit.wrap(f"create_{name}", take_old_keywords if name not in CAUSAL else take_old_arguments)


def take_old_arguments(original: Original, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 3 and isinstance(args[3], torch.Tensor):  # cache_position came fourth
        took_effect()
        args, later = args[:3], args[4:]
        kwargs.update(zip(("past_key_values", "position_ids", "or_mask_function", "and_mask_function"), later))
    return take_old_keywords(original, *args, **kwargs)


def take_old_keywords(original: Original, *args: Any, **kwargs: Any) -> Any:
    if BOTH_ARE_GONE and ("input_embeds" in kwargs or "cache_position" in kwargs):
        took_effect()
        kwargs = {name.replace("input_embeds", "inputs_embeds"): value for name, value in kwargs.items()}
        kwargs.pop("cache_position", None)
    return original(*args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from transformers import DynamicCache
    from transformers.masking_utils import create_causal_mask

    from compatshim.proof import models

    config, cache = models.llama(attn_implementation="eager").config, DynamicCache()
    cache.update(*torch.zeros(2, 1, 2, 1, 8, device=device), 0)
    embeddings, padding = torch.zeros(1, 2, 16, device=device), torch.tensor([[0, 1, 1]], device=device)
    old = {"input_embeds": embeddings, "attention_mask": padding, "cache_position": torch.tensor([1, 2], device=device)}
    by_name = create_causal_mask(config=config, past_key_values=cache, **old)
    assert (by_name < 0).tolist() == [[[[True, False, True], [True, False, False]]]]
    assert torch.equal(create_causal_mask(config, *old.values(), cache), by_name)
