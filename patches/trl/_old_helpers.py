"""Functions and classes that trl has removed, built on what the libraries have now. Imported on first use."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

IGNORED = -100
TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn['role'] ~ '\\n' ~ turn['content'] ~ '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
)


class DataCollatorForCompletionOnlyLM(transformers.DataCollatorForLanguageModeling):
    """Labels follow the last response marker. With an instruction marker, they cover every answer."""

    def __init__(
        self,
        response_template: str | list[int],
        instruction_template: str | list[int] | None = None,
        *args: Any,
        mlm: bool = False,
        ignore_index: int = IGNORED,
        padding_free: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, mlm=mlm, **kwargs)
        self.response_template, self.instruction_template = response_template, instruction_template
        self.response_token_ids: Any
        self.response_token_ids, self.instruction_token_ids = (
            self.tokenizer.encode(marker, add_special_tokens=False) if isinstance(marker, str) else marker
            for marker in (response_template, instruction_template)
        )
        self.ignore_index, self.padding_free = ignore_index, padding_free

    def torch_call(self, examples: list[Any]) -> Any:
        # SFTTrainer now adds labels, which tokenizers can't pad.
        rows = [{k: v for k, v in row.items() if k != "labels"} if hasattr(row, "items") else row for row in examples]
        batch = super().torch_call(rows)
        for labels in batch["labels"]:
            learned = torch.zeros_like(labels, dtype=torch.bool)
            for start, end in self._answers(labels.tolist()):
                learned[start:end] = True
            labels[~learned] = self.ignore_index
        return self._as_one_row(batch) if self.padding_free else batch

    def _answers(self, tokens: list[int]) -> list[tuple[int, int]]:
        starts = [at + len(self.response_token_ids) for at in _occurrences(self.response_token_ids, tokens)]
        questions = _occurrences(self.instruction_token_ids, tokens) if self.instruction_token_ids else None
        if not starts or questions == []:
            marker = self.instruction_template if starts else self.response_template
            warnings.warn(f"A row lacks the marker {marker!r}, so it is left out of the loss.", stacklevel=1)
            return []
        if questions is None:
            return [(starts[-1], len(tokens))]
        return [(start, next((at for at in questions if at >= start), len(tokens))) for start in starts]

    def _as_one_row(self, batch: Any) -> Any:
        real = batch.pop("attention_mask").bool()
        positions = (real.cumsum(1) - 1)[real][None]
        labels = batch["labels"][real][None].masked_fill(positions == 0, self.ignore_index)
        return {"input_ids": batch["input_ids"][real][None], "position_ids": positions, "labels": labels}


class ConstantLengthDataset(torch.utils.data.IterableDataset):
    """Joins texts with EOS and cuts full blocks, one buffer at a time. Each buffer's tail is dropped."""

    def __init__(
        self,
        tokenizer: Any,
        dataset: Any,
        dataset_text_field: str | None = None,
        formatting_func: Callable[[Any], str] | None = None,
        infinite: bool = False,
        seq_length: int = 1024,
        num_of_sequences: int = 1024,
        chars_per_token: float = 3.6,
        eos_token_id: int = 0,
        shuffle: bool = True,
        append_concat_token: bool = True,
        add_special_tokens: bool = True,
    ) -> None:
        if formatting_func is None and dataset_text_field is None:
            raise ValueError("ConstantLengthDataset needs dataset_text_field or formatting_func")
        self.tokenizer, self.dataset, self.seq_length = tokenizer, dataset, seq_length
        self.dataset_text_field, self.formatting_func = dataset_text_field, formatting_func
        self.infinite, self.shuffle, self.add_special_tokens = infinite, shuffle, add_special_tokens
        self.max_buffer_size = seq_length * chars_per_token * num_of_sequences
        self.separator = [tokenizer.eos_token_id or eos_token_id] if append_concat_token else []

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        for texts in self._buffers():
            rows = self.tokenizer(texts, add_special_tokens=self.add_special_tokens, verbose=False)["input_ids"]
            stream, size = [token for row in rows for token in (*row, *self.separator)], self.seq_length
            blocks = [stream[start : start + size] for start in range(0, len(stream) - size + 1, size)]
            if self.shuffle:
                random.shuffle(blocks)
            yield from ({"input_ids": torch.tensor(block), "labels": torch.tensor(block)} for block in blocks)

    def _buffers(self) -> Iterator[list[str]]:
        texts, characters, again = [], 0, True
        while again:
            again = False
            for row in self.dataset:
                again = self.infinite
                texts.append(self.formatting_func(row) if self.formatting_func else row[self.dataset_text_field])
                characters += len(texts[-1])
                if characters >= self.max_buffer_size:
                    yield texts
                    texts, characters = [], 0
        if texts:
            yield texts


def setup_chat_format(model: Any, tokenizer: Any, format: str = "chatml", resize_to_multiple_of: Any = None) -> Any:
    if format != "chatml":
        raise ValueError(f"setup_chat_format knows only the format 'chatml', not {format!r}")
    tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token = TURN_START, TURN_END, TURN_END
    tokenizer.add_special_tokens({"additional_special_tokens": [TURN_START, TURN_END]})
    tokenizer.chat_template = CHATML
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=resize_to_multiple_of)
    for config in filter(None, (model.config, getattr(model, "generation_config", None))):
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            setattr(config, name, getattr(tokenizer, name))
    return model, tokenizer


def get_kbit_device_map() -> dict[str, int] | None:
    from accelerate import PartialState
    from accelerate.utils import is_xpu_available

    return {"": PartialState().local_process_index} if torch.cuda.is_available() or is_xpu_available() else None


class LengthSampler:
    def __init__(self, min_value: int, max_value: int) -> None:
        self.values = list(range(min_value, max_value))

    def __call__(self) -> int:
        import numpy

        return int(numpy.random.choice(self.values))


def _occurrences(marker: list[int], tokens: list[int]) -> list[int]:
    return [at for at, token in enumerate(tokens) if token == marker[0] and tokens[at : at + len(marker)] == [*marker]]
