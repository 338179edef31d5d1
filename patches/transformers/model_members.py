"""PreTrainedModel has lost the helpers with which model code builds its masks, and has changed how it checkpoints."""

from __future__ import annotations

import inspect
import sys
from pathlib import Path
from typing import Any

import torch

from compatshim import versions
from compatshim.patch import Editor, Original, Patch, marker

from .._members import restore_members
from ._model_code import own_classes, takes, takes_any_keyword

PATCH = Patch(
    summary="Give models back get_head_mask, get_extended_attention_mask and other removed methods.",
    kind="crash",
    when=("transformers>=4.35",),
    module="transformers.modeling_utils",
    symptom="object has no attribute",
    errors=(
        "has no attribute '(get_head_mask|get_extended_attention_mask|invert_attention_mask|"
        "_prepare_decoder_attention_mask|_update_causal_mask|_tie_or_clone_weights|"
        "_extract_past_from_model_output)'",
    ),
    remedy="Build the masks with transformers.masking_utils, and drop head_mask.",
    upstream=("huggingface/transformers#41076",),
)

took_effect = marker(__name__)

CHECKPOINTING = ("gradient_checkpointing_enable", "_set_gradient_checkpointing")


def apply(edit: Editor) -> None:
    def adapt(cls: type) -> None:
        for own in own_classes(cls):
            for name in CHECKPOINTING:
                method = vars(own).get(name)
                if inspect.isfunction(method) and not takes(method, "every_n_layers") and not takes_any_keyword(method):
                    edit.wrap_in(own, name, leave_out_new_defaults)

    by_last_release: dict[str, list[Any]] = {
        "4.34": [_prepare_decoder_attention_mask],
        "4.48": [_extract_past_from_model_output],
        "4.52": [_update_causal_mask],
        "4.57": [
            get_head_mask,
            get_extended_attention_mask,
            invert_attention_mask,
            _tie_or_clone_weights,
            floating_point_ops,
        ],
    }
    for last, methods in by_last_release.items():
        restore_members(edit, "PreTrainedModel", f"transformers {last}", {m.__name__: m for m in methods})
    edit.before_construction("PreTrainedModel", adapt)


def leave_out_new_defaults(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    unknown = {"every_n_layers": 1, "offload": False, "gradient_checkpointing_kwargs": None}
    asked = {k: v for k, v in kwargs.items() if takes(original, k) or k not in unknown or v != unknown[k]}
    if len(asked) < len(kwargs):
        took_effect()
    return original(model, *args, **asked)


def get_head_mask(self: Any, head_mask: Any, num_hidden_layers: int, is_attention_chunked: bool = False) -> Any:
    if head_mask is None:
        return [None] * num_hidden_layers
    by_layer = head_mask.to(self.dtype).expand(num_hidden_layers, -1)[:, None, :, None, None]
    return by_layer[..., None] if is_attention_chunked else by_layer


def invert_attention_mask(self: Any, encoder_attention_mask: torch.Tensor) -> torch.Tensor:
    return additive(encoder_attention_mask, self.dtype)


def get_extended_attention_mask(
    self: Any, attention_mask: torch.Tensor, input_shape: Any, device: Any = None, dtype: Any = None
) -> torch.Tensor:
    if attention_mask.dim() not in (2, 3):
        raise ValueError(f"an attention mask has 2 or 3 dimensions, not the shape {tuple(attention_mask.shape)}")
    if attention_mask.dim() == 2 and getattr(self.config, "is_decoder", False):
        attention_mask = causal(attention_mask, input_shape[1])
    return additive(attention_mask, dtype or self.dtype)


def _prepare_decoder_attention_mask(self: Any, mask: Any, shape: Any, embeddings: torch.Tensor, past: int) -> Any:
    mask = embeddings.new_ones(shape[0], past + shape[1]) if mask is None else mask
    return additive(causal(mask, shape[1]), embeddings.dtype)


def _update_causal_mask(
    self: Any, mask: Any, embeddings: torch.Tensor, cache_position: Any = None, *_: Any, **__: Any
) -> Any:
    if "flash" in str(getattr(self.config, "_attn_implementation", None)):
        return mask if mask is not None and not mask.all() else None
    if mask is not None and mask.dim() == 4:
        return mask
    past = 0 if cache_position is None else int(cache_position[0])
    return _prepare_decoder_attention_mask(self, mask, embeddings.shape, embeddings, past)


def causal(mask: torch.Tensor, queries: int) -> torch.Tensor:
    keys = mask.shape[1]
    return mask[:, None] * mask.new_ones(queries, keys).tril(keys - queries)


def additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    by_head = mask[:, None] if mask.dim() == 3 else mask[:, None, None]
    return (1 - by_head.to(dtype)) * torch.finfo(dtype).min


def _tie_or_clone_weights(self: Any, output_embeddings: Any, input_embeddings: Any) -> None:
    output_embeddings.weight = input_embeddings.weight
    rows, bias = len(input_embeddings.weight), getattr(output_embeddings, "bias", None)
    if bias is not None:
        bias.data = torch.cat([bias.data[:rows], bias.data.new_zeros(max(rows - len(bias), 0))])
    if hasattr(output_embeddings, "out_features"):
        output_embeddings.out_features = rows


def _extract_past_from_model_output(self: Any, outputs: Any, **old: Any) -> Any:
    """Until 4.41 it gave the cache, and later its name too. Callers of the later form have a `cache_name`."""
    cache = getattr(outputs, "past_key_values", None)
    caller = sys._getframe(1).f_code
    return ("past_key_values", cache) if "cache_name" in caller.co_varnames else cache


def floating_point_ops(self: Any, input_dict: dict[str, Any], exclude_embeddings: bool = True) -> int:
    tokens = input_dict[self.main_input_name].numel() if self.main_input_name in input_dict else 0
    return int(6 * tokens * self.num_parameters(exclude_embeddings=exclude_embeddings))


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import models

    model, mask = models.llama(is_decoder=True).to(device), torch.tensor([[0, 1, 1]], device=device)
    hidden = [[[[True, False, True], [True, False, False]]]]
    embeddings = model.model.embed_tokens(mask[:, 1:])
    assert (model.model._prepare_decoder_attention_mask(mask, (1, 2), embeddings, 1) < 0).tolist() == hidden
    if versions.holds("transformers>=4.53"):  # the library's own had several signatures
        assert (model.model._update_causal_mask(mask, embeddings, torch.tensor([1, 2]), None) < 0).tolist() == hidden
    assert (model.get_extended_attention_mask(mask, (1, 2)) < 0).tolist() == hidden
    assert (model.invert_attention_mask(mask) < 0).tolist() == [[[[True, False, False]]]]
    assert model.get_head_mask(torch.tensor([1, 0]), 3).flatten().tolist() == [1, 0] * 3
