"""Models with tied weights, sharded by accelerate and checked against a plain loop."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import nn

from compatshim.proof import models, oracle
from compatshim.proof.setups import Setup, own_share


class Plain(nn.Module):
    """Not a transformers model, so it has no `_tied_weights_keys`."""

    def __init__(self, tied: bool = True) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix = nn.Embedding(models.VOCABULARY, 8), nn.Linear(8, 8)
        self.head = nn.Linear(8, models.VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, input_ids: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.head(self.mix(self.embed(input_ids)).tanh()),)


class WithPatternKeys(Plain):
    _tied_weights_keys: ClassVar[list[str]] = [r"h\w+\.weight"]


class AroundLlama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = llama()

    def forward(self, input_ids: torch.Tensor) -> Any:
        return self.inner(input_ids)


def untied() -> nn.Module:
    return Plain(tied=False)


def llama() -> nn.Module:
    return models.llama(tie_word_embeddings=True)


def headless() -> nn.Module:
    """Its config and `_tied_weights_keys` still speak of a tie."""
    model = models.llama(tie_word_embeddings=True, hidden_size=models.VOCABULARY)
    model.lm_head = nn.Identity()
    return model


def lora() -> nn.Module:
    return models.with_lora(llama())


def bert() -> nn.Module:
    from transformers import BertConfig, BertForMaskedLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return BertForMaskedLM(BertConfig(vocab_size=models.VOCABULARY, **sizes, **no_dropout))


def move_to_meta(model: nn.Module) -> None:
    """As from_pretrained leaves the ranks that load nothing: parameters on meta, and the ties intact."""
    twins = {id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in model.parameters()}
    slots = [
        [(module, name, twins[id(p)]) for name, p in module.named_parameters(recurse=False)]
        for module in model.modules()
    ]
    for module, name, twin in itertools.chain(*slots):
        setattr(module, name, twin)


def check(mode: str, build: Callable[[], nn.Module], on_meta: tuple[int, ...], device: str, **plugin: Any) -> None:
    """The ranks in `on_meta` start without weights. If rank 0 does too, they are loaded after sharding."""
    batches = models.tokens(12).split(4)
    right, parameter_count = oracle.plain_loop(build(), batches, models.causal_loss), len(list(build().parameters()))
    Setup(mode).start()
    options = {"auto_wrap_policy": "NO_WRAP", "cpu_ram_efficient_loading": True, **plugin}
    accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(**options))
    model = build()
    if accelerator.process_index in on_meta:
        move_to_meta(model)
    if mode == "fsdp2":
        model, optimizer = accelerator.prepare(model, oracle.sgd(model))
    else:
        model = accelerator.prepare(model)
        optimizer = oracle.sgd(model)
    Setup(mode).assert_wraps(model)
    if plugin.get("use_orig_params", True):
        found = len(list(model.parameters()))
        assert found == parameter_count, f"the weights came untied: {found} parameters, not {parameter_count}"
    if 0 in on_meta:
        model.load_state_dict(build().state_dict())
    for batch in batches:
        accelerator.backward(models.causal_loss(model, own_share(batch, device)))
        optimizer.step()
        optimizer.zero_grad()
    right.assert_matched_by(model)
