"""Cuts a tokenized preference row to `max_prompt_length` and `max_completion_length`, as older trl did."""

from __future__ import annotations

import functools
from typing import Any

from compatshim import era

from ._calls import columns

ANSWERS = ("chosen", "rejected", "completion", "KL_completion")
PROMPT_SIDE = "prompt_truncation_mode"  # where the old keyword is kept, because the field now has another default


def cut_rows(dataset: Any, config: Any, *, only_if_too_long: bool) -> Any:
    limits = {name: vars(config).get(f"max_{name}_length") for name in ("prompt", "completion")}
    suffix = "_ids" if "prompt_ids" in columns(dataset) else "_input_ids"
    keep_start = vars(config).get(PROMPT_SIDE, _kto_side(config)) == "keep_start"
    cut = functools.partial(_cut_if_too_long if only_if_too_long else _cut, suffix, keep_start, config.max_length)
    return dataset.map(cut, fn_kwargs=limits)


def cut_joined(row: dict[str, Any], config: Any, total: int) -> dict[str, Any]:
    """For ORPO and CPO, whose rows hold each answer behind its prompt."""
    size, sides = len(row["prompt_input_ids"]), ANSWERS[:2]
    parts = {
        "prompt_ids": row["prompt_input_ids"],
        **{f"{side}_ids": row[f"{side}_input_ids"][size:] for side in sides},
    }
    limit = vars(config)["max_prompt_length"]
    cut = _cut_if_too_long("_ids", _kto_side(config) == "keep_start", total, parts, limit, None)
    prompt = cut["prompt_ids"]
    ids = {"prompt": prompt, **{side: prompt + cut[f"{side}_ids"] for side in sides}}
    return {
        **{f"{name}_input_ids": tokens for name, tokens in ids.items()},
        **{f"{name}_attention_mask": [1] * len(tokens) for name, tokens in ids.items()},
        **{f"{side}_labels": [-100] * len(prompt) + cut[f"{side}_ids"] for side in sides},
    }


def cut_before_joining(join: Any, limit: int, keep_start: bool, row: Any, model: Any = None, **settings: Any) -> Any:
    """For KTO until trl 1.2, which adds BOS and EOS as it joins a prompt and its answer."""
    prompt, answer, tokenizer = row["prompt_input_ids"], row["answer_input_ids"], settings["tokenizer"]
    room = settings["max_length"] - (prompt[:1] != [tokenizer.bos_token_id]) - (answer[-1:] != [tokenizer.eos_token_id])
    cut = _cut_if_too_long("", keep_start, room, {"prompt": prompt, "completion": answer}, limit, None)
    parts = {"prompt": cut["prompt"], "answer": cut["completion"]}
    ids = {f"{name}_input_ids": tokens for name, tokens in parts.items()}
    masks = {f"{name}_attention_mask": [1] * len(tokens) for name, tokens in parts.items()}
    return join({**row, **ids, **masks}, model, **settings)


def cuts_only_long_rows() -> bool:
    return era.predates("trl<0.12")


def _kto_side(config: Any) -> Any:
    return None if "truncation_mode" in config.__dataclass_fields__ else vars(config).get("truncation_mode")


def _cut(suffix: str, keep_start: bool, total: Any, row: dict[str, Any], prompt: Any, completion: Any) -> Any:
    ids = row[f"prompt{suffix}"]
    answers = {name + suffix: row[name + suffix][:completion] for name in ANSWERS if name + suffix in row}
    return {f"prompt{suffix}": ids[-prompt:] if prompt else ids, **answers}


def _cut_if_too_long(
    suffix: str, keep_start: bool, total: Any, row: dict[str, Any], prompt: Any, completion: Any
) -> Any:
    ids, answers = (
        row[f"prompt{suffix}"],
        {name + suffix: row[name + suffix] for name in ANSWERS if name + suffix in row},
    )
    longest = max(len(answer) for name, answer in answers.items() if not name.startswith("KL"))
    if total and prompt and len(ids) + longest > total:
        ids = ids[:prompt] if keep_start else ids[-prompt:]
        if len(ids) + longest > total:
            answers = {name: answer[: total - prompt] for name, answer in answers.items()}
    return {f"prompt{suffix}": ids, **answers}
