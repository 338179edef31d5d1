"""Tiny models in the style of code that was written for transformers 4, as on the Hub."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from compatshim.proof.models import VOCABULARY

SPAN = 32


class OldConfig(PretrainedConfig):
    model_type = "old"

    def __init__(self, width: int = 16, rope_theta: float = 100.0, rope_scaling: Any = None, **kwargs: Any) -> None:
        self.vocab_size, self.width, self.rope_theta, self.rope_scaling = VOCABULARY, width, rope_theta, rope_scaling
        super().__init__(**kwargs)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.spread, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("visible", torch.ones(SPAN, SPAN).tril().bool(), persistent=False)

    def forward(self, x: torch.Tensor, padding: torch.Tensor, remember: Any) -> torch.Tensor:
        queries, keys, values = self.spread(x)[:, None].chunk(3, -1)
        keys, values = remember(keys, values)
        length = keys.shape[2]
        scores = (queries @ keys.transpose(2, 3)).masked_fill(
            ~self.visible[length - x.shape[1] : length, :length], -1e9
        )
        return x + self.merge(((scores + padding.clamp(min=-1e8)).softmax(-1) @ values)[:, 0])


class TupleCacheModel(PreTrainedModel):
    """As in 2023: the cache is a tuple, and nothing inherits from GenerationMixin."""

    config_class = OldConfig
    _tied_weights_keys: ClassVar[list[str]] = ["head.weight"]

    def __init__(self, config: OldConfig) -> None:
        super().__init__(config)
        self.words = nn.Embedding(config.vocab_size, config.width, config.pad_token_id)
        self.blocks = nn.ModuleList(Block(config.width) for _ in range(2))
        self.head = nn.Linear(config.width, config.vocab_size, bias=False)
        stretch = 1 if config.rope_scaling is None else config.rope_scaling["factor"]
        self.places = torch.outer(
            torch.arange(SPAN) / stretch, config.rope_theta ** -torch.linspace(0, 1, config.width)
        )
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, (nn.Linear, nn.Embedding)):
            module.weight.data.normal_(0, 0.5)
        if isinstance(module, Block):
            module.merge.weight.data.normal_(0, 0.8)

    def get_input_embeddings(self) -> nn.Module:
        return self.words

    def set_input_embeddings(self, words: nn.Module) -> None:
        self.words = words

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def set_output_embeddings(self, head: nn.Module) -> None:
        self.head = head

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: Any = None,
        position_ids: Any = None,
        past_key_values: Any = None,
        use_cache: Any = None,
        return_dict: Any = None,
    ) -> Any:
        past = self.length_of(past_key_values)
        if attention_mask is None:
            attention_mask = input_ids.new_ones(len(input_ids), past + input_ids.shape[1])
        if position_ids is None:
            position_ids = torch.arange(past, past + input_ids.shape[1])[None]
        x = self.words(input_ids) + self.places[position_ids.cpu()].sin().to(input_ids.device)
        x, cache = self.run_blocks(x, self.invert_attention_mask(attention_mask), past_key_values)
        return CausalLMOutputWithPast(logits=self.head(x), past_key_values=cache if use_cache else None)

    def length_of(self, past: Any) -> int:
        return 0 if past is None else int(past[0][0].shape[2])

    def run_blocks(self, x: torch.Tensor, padding: torch.Tensor, past: Any) -> Any:
        present: list[Any] = []
        for block, earlier, _ in zip(self.blocks, past or (None, None), self.get_head_mask(None, 2)):

            def remember(*new: torch.Tensor, earlier: Any = earlier) -> Any:
                present.append(tuple(torch.cat(pair, 2) for pair in zip(earlier, new)) if earlier else new)
                return present[-1]

            x = block(x, padding, remember)
        return x, tuple(present)

    def prepare_inputs_for_generation(
        self, input_ids: torch.Tensor, past_key_values: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        new = slice(-1 if past_key_values else 0, None)
        positions = kwargs.get("position_ids")
        if positions is None:
            positions = (attention_mask.cumsum(-1) - 1).clamp(min=0)[:, new]
        inputs = {"input_ids": input_ids[:, new], "attention_mask": attention_mask, "position_ids": positions}
        return {**inputs, "past_key_values": past_key_values, "use_cache": kwargs.get("use_cache")}

    @staticmethod
    def _reorder_cache(past: Any, beams: torch.Tensor) -> Any:
        return tuple(tuple(states[beams] for states in layer) for layer in past)


class CacheClassModel(TupleCacheModel):
    """As in early 2024: a DynamicCache inside, and either kind outside."""

    _supports_cache_class = True

    def length_of(self, past: Any) -> int:
        return 0 if past is None else int(past.get_usable_length(1))

    def run_blocks(self, x: torch.Tensor, padding: torch.Tensor, past: Any) -> Any:
        from transformers import DynamicCache

        cache = DynamicCache.from_legacy_cache(past.to_legacy_cache() if past else None)
        for number, block in enumerate(self.blocks):
            x = block(x, padding, lambda *new, number=number: cache.update(*new, number))
        return x, cache

    def prepare_inputs_for_generation(  # type: ignore[override]
        self, input_ids: torch.Tensor, past_key_values: Any, attention_mask: Any, cache_position: Any, **kwargs: Any
    ) -> dict[str, Any]:
        assert past_key_values.get_max_length() is None and cache_position[0] == past_key_values.seen_tokens
        return super().prepare_inputs_for_generation(input_ids, past_key_values, attention_mask, **kwargs)


def with_tuple_cache(**config: Any) -> Any:
    torch.manual_seed(0)
    return TupleCacheModel(OldConfig(**config)).eval()


def with_cache_class(**config: Any) -> Any:
    torch.manual_seed(0)
    return CacheClassModel(OldConfig(**config)).eval()
