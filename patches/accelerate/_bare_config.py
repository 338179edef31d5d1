"""Turns the DeepSpeed config of a TrainingArguments into one for a hand-written loop."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

from ._batch_sizes import ACCUMULATION, MICRO, TOTAL, number, remaining_factor

SIZED_BY_THE_MODEL = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")


class Given(NamedTuple):
    written: dict[str, Any]  # as the user wrote it
    filled: dict[str, Any]  # with the arguments' values in place of "auto"
    micro_batch: int
    precision: str
    ranks: int

    @classmethod
    def to(cls, arguments: Any) -> Given:
        from accelerate.utils import HfDeepSpeedConfig

        return cls(
            written=HfDeepSpeedConfig(arguments.deepspeed).config,
            filled=copy.deepcopy(arguments.hf_deepspeed_config.config),
            micro_batch=arguments.per_device_train_batch_size,
            precision="fp16" if arguments.fp16 else "bf16" if arguments.bf16 else "no",
            ranks=arguments.world_size,
        )

    def accumulation(self) -> int:
        total, micro, stated = (number(self.written, key) for key in (TOTAL, MICRO, ACCUMULATION))
        if stated is None and total and micro:
            return remaining_factor(total, micro, self.ranks)
        return number(self.filled, ACCUMULATION) or 1

    def config(self, accumulation: int) -> dict[str, Any]:
        """The micro batch stays "auto" if only a DataLoader could tell it better than the arguments."""
        config = copy.deepcopy(self.filled)
        total, micro = number(self.written, TOTAL), number(self.written, MICRO)
        if total and not micro:
            micro = remaining_factor(total, number(self.written, ACCUMULATION) or accumulation, self.ranks)
        elif total and micro and total != micro * self.accumulation() * self.ranks:
            raise ValueError(
                f"compatshim: the DeepSpeed config has {TOTAL}={total}, but {MICRO}={micro} and "
                f"{ACCUMULATION}={self.accumulation()} on {self.ranks} ranks make another number."
            )
        config.update({MICRO: micro or "auto", ACCUMULATION: accumulation, TOTAL: "auto"})
        for precision in ("fp16", "bf16"):  # accelerate fills these from mixed_precision
            if self.written.get(precision, {}).get("enabled") == "auto":
                config[precision]["enabled"] = "auto"
        return config


def drop_what_the_script_brings(config: dict[str, Any], objects: Iterable[Any]) -> list[str]:
    """accelerate refuses an optimizer or scheduler that is in both the config and the script. Returns those dropped."""
    import torch

    own_optimizer = any(isinstance(item, torch.optim.Optimizer) for item in objects)
    own_scheduler = any(hasattr(item, "last_epoch") for item in objects)
    placeholder = any(type(item).__name__ == "DummyScheduler" for item in objects)
    unfinished = "auto" in config.get("scheduler", {}).get("params", {}).values()  # Trainer would have filled it in
    replaced = {
        "optimizer": own_optimizer,
        "scheduler": own_scheduler or (own_optimizer and unfinished and not placeholder),
    }
    return [section for section, drop in replaced.items() if drop and config.pop(section, None) is not None]


def default_what_the_model_cannot_size(config: dict[str, Any], objects: Iterable[Any]) -> None:
    import torch

    for model in (item for item in objects if isinstance(item, torch.nn.Module)):
        if not any(hasattr(getattr(model, "config", None), name) for name in ("hidden_size", "hidden_sizes")):
            zero = config["zero_optimization"]
            for key in [key for key in SIZED_BY_THE_MODEL if zero.get(key) == "auto"]:
                del zero[key]
