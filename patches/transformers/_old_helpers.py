"""Functions and classes that transformers has removed, built on what it has now. Imported on first use."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers


class AdamW(torch.optim.Optimizer):
    """Not torch's AdamW: the defaults differ, eps is added before the bias correction, and decay follows the step."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
    ) -> None:
        if lr < 0 or eps < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"AdamW needs lr >= 0, eps >= 0 and betas in [0, 1), not {lr}, {eps} and {betas}")
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "correct_bias": correct_bias}
        super().__init__(params, settings)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, group)
        return loss

    def _update(self, parameter: torch.Tensor, group: dict[str, Any]) -> None:
        state, (first, second), rate = self.state[parameter], group["betas"], group["lr"]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
        state["step"] += 1
        mean = state["exp_avg"].lerp_(parameter.grad, 1 - first)
        square = state["exp_avg_sq"].lerp_(parameter.grad.square(), 1 - second)
        steps = float(state["step"])
        correction = math.sqrt(1 - second**steps) / (1 - first**steps) if group["correct_bias"] else 1.0
        parameter -= rate * correction * mean / (square.sqrt() + group["eps"])
        parameter *= 1 - rate * group["weight_decay"]


class AutoModelWithLMHead:
    """It chose the head with which the model was pretrained."""

    @staticmethod
    def _class_for(config: Any) -> Any:
        if config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        return transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        return cls._class_for(config).from_config(config, **kwargs)

    @classmethod
    def from_pretrained(cls, path: Any, *args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("config") or transformers.AutoConfig.from_pretrained(path, **kwargs)
        return cls._class_for(config).from_pretrained(path, *args, **kwargs)


class ShardedDDPOption(str, enum.Enum):
    """Trainer subclasses compare `self.sharded_ddp` with these. It is always None now."""

    SIMPLE, ZERO_DP_2, ZERO_DP_3 = "simple", "zero_dp_2", "zero_dp_3"
    OFFLOAD, AUTO_WRAP = "offload", "auto_wrap"


class Examples(torch.utils.data.Dataset):
    examples: list[Any]

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Any:
        return self.examples[index]


class TextDataset(Examples):
    """Full blocks of one file. Nothing is cached, so the arguments on caching have no effect."""

    def __init__(
        self, tokenizer: Any, file_path: str, block_size: int, overwrite_cache: bool = False, cache_dir: Any = None
    ) -> None:
        ids = tokenizer(Path(file_path).read_text(encoding="utf-8"), add_special_tokens=False, verbose=False).input_ids
        size = block_size - tokenizer.num_special_tokens_to_add()
        blocks = (ids[start : start + size] for start in range(0, len(ids) - size + 1, size))
        self.examples = [tokenizer.build_inputs_with_special_tokens(block) for block in blocks]

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.tensor(self.examples[index])


class LineByLineTextDataset(Examples):
    def __init__(self, tokenizer: Any, file_path: str, block_size: int) -> None:
        lines = [line for line in Path(file_path).read_text(encoding="utf-8").splitlines() if line.strip()]
        rows = tokenizer(lines, truncation=True, max_length=block_size).input_ids
        self.examples = [{"input_ids": torch.tensor(row)} for row in rows]


def top_k_top_p_filtering(
    logits: torch.Tensor,
    top_k: int = 0,
    top_p: float = 1.0,
    filter_value: float = -math.inf,
    min_tokens_to_keep: int = 1,
) -> torch.Tensor:
    warpers = [transformers.TopKLogitsWarper(top_k, filter_value, min_tokens_to_keep)] if top_k > 0 else []
    warpers += [transformers.TopPLogitsWarper(top_p, filter_value, min_tokens_to_keep)] if 0 <= top_p <= 1 else []
    return transformers.LogitsProcessorList(warpers)(None, logits)


def get_parameter_dtype(module: torch.nn.Module) -> torch.dtype:
    dtypes = [tensor.dtype for tensor in (*module.parameters(), *module.buffers())]
    return next((dtype for dtype in dtypes if dtype.is_floating_point), dtypes[-1])


def get_parameter_device(module: torch.nn.Module) -> torch.device:
    return next(tensor.device for tensor in (*module.parameters(), *module.buffers()))


class OffloadedCache(transformers.DynamicCache):
    def __init__(self) -> None:
        super().__init__(offloading=True)
