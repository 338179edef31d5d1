"""What the scenarios of the two promises share: rows, a quiet Trainer, and the comparison of weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import PrinterCallback, Trainer

from compatshim.proof import models, oracle
from compatshim.proof.measurement import UPDATE_TOLERANCE, Measurement

ACCUMULATION, MICRO_BATCH = 3, 2

Rows = Sequence[dict[str, torch.Tensor]]
Batch = dict[str, torch.Tensor]


class QuietTrainer(Trainer):
    def __init__(self, model: nn.Module, arguments: Any, rows: Any, **options: Any) -> None:
        super().__init__(model, arguments, train_dataset=rows, **options)
        self.remove_callback(PrinterCallback)


class OrderedTrainer(QuietTrainer):
    def _get_train_sampler(self, *_: object) -> torch.utils.data.Sampler:
        return torch.utils.data.SequentialSampler(self.train_dataset)


def ranks() -> int:
    return int(torch.distributed.get_world_size()) if torch.distributed.is_initialized() else 1


def wait_for_all() -> None:
    if ranks() > 1:
        torch.distributed.barrier()


def small_llama(**config: Any) -> nn.Module:
    return models.llama(**{"num_hidden_layers": 1, **config})


def small_bert() -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"vocab_size": models.VOCABULARY, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    settings = {"num_attention_heads": 2, "max_position_embeddings": 8, "initializer_range": 0.2}
    config = BertConfig(**sizes, **settings, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return BertForSequenceClassification(config)


def small_gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": models.VOCABULARY, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}
    return GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False))


def stacked(rows: Rows) -> Batch:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def windows(rows: Rows) -> list[Batch]:
    """The rows of each update, from all ranks and all its micro-batches."""
    size = ACCUMULATION * MICRO_BATCH * ranks()
    return [stacked(rows[start : start + size]) for start in range(0, len(rows), size)]


def next_token_loss(model: nn.Module, batch: Batch, **options: Any) -> torch.Tensor:
    logits = model(input_ids=batch["input_ids"])[0].float()
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), **options)


def compare(
    model: nn.Module, right: oracle.PlainRun, tolerance: float = UPDATE_TOLERANCE, reference: str = "a plain loop's"
) -> Measurement:
    got, size = oracle.weights(model), oracle.distance(right.start, right.end)
    ratio, error = oracle.distance(got, right.start) / size, oracle.distance(got, right.end) / size
    fault = f"the update is {ratio:.2f} times {reference}, and differs from it by {error:.1%}"
    return Measurement(ratio, error, "" if error < tolerance else fault)
