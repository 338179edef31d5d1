"""Ways to train on several ranks, as `accelerate launch` and a DeepSpeed config would set them up."""

from __future__ import annotations

import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compatshim.proof import models
from compatshim.proof.oracle import LEARNING_RATE, sgd
from compatshim.versions import holds

HAS_FSDP2 = ("accelerate>=1.8", "torch>=2.6")  # 1.6 and 1.7 have it too, but only for CUDA


@dataclass(frozen=True)
class Setup:
    mode: str  # ddp, fsdp1, fsdp2, zero1, zero2 or zero3
    lora: bool = False
    bf16: bool = False
    checkpointing: bool = False
    offload: bool = False
    flat: bool = False  # FSDP1 without use_orig_params
    strategy: str = "FULL_SHARD"

    @property
    def available(self) -> bool:
        return self.mode != "fsdp2" or all(map(holds, HAS_FSDP2))

    @property
    def wrapper_name(self) -> str:
        names = {"ddp": "DistributedDataParallel", "fsdp1": "FullyShardedDataParallel", "fsdp2": "FSDP"}
        return names.get(self.mode, "DeepSpeedEngine")

    def model(self, **config: Any) -> nn.Module:
        model = models.llama(**config)
        return models.with_lora(model, task_type="CAUSAL_LM") if self.lora else model

    def start(self) -> None:
        """Forget the previous scenario, and export this one's variables."""
        start_afresh()
        if self.bf16:
            os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
        if self.mode.startswith("fsdp"):
            os.environ.update(
                ACCELERATE_USE_FSDP="true",
                FSDP_VERSION=self.mode[-1],
                FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP",
                FSDP_ACTIVATION_CHECKPOINTING=str(self.checkpointing).lower(),
                FSDP_OFFLOAD_PARAMS=str(self.offload).lower(),
            )
        if self.mode == "fsdp1":
            os.environ.update(FSDP_USE_ORIG_PARAMS=str(not self.flat).lower(), FSDP_SHARDING_STRATEGY=self.strategy)
        if self.mode == "fsdp2":
            os.environ["FSDP_RESHARD_AFTER_FORWARD"] = "true"

    def arguments(self, device: str, folder: Path, **overrides: Any) -> Any:
        """TrainingArguments for plain SGD. They reset accelerate's state, so this starts the scenario."""
        from transformers import TrainingArguments

        self.start()
        settings: dict[str, Any] = {
            "per_device_train_batch_size": 2,
            "optim": "sgd",
            "learning_rate": LEARNING_RATE,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0.0,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            "remove_unused_columns": False,
            "dataloader_pin_memory": False,
            "label_names": ["labels"],
            "bf16": self.bf16,
        }
        if self.mode.startswith("zero"):
            automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
            settings["deepspeed"] = zero_config(int(self.mode[-1]), **dict.fromkeys(automatic, "auto"))
        else:
            settings["use_cpu"] = device == "cpu"
        return TrainingArguments(str(folder), **{**settings, **overrides})

    def assert_wraps(self, model: nn.Module) -> None:
        found = type(getattr(model, "_orig_mod", model)).__name__
        assert found.startswith(self.wrapper_name), f"it trains without {self.wrapper_name}, as a bare {found}"


def start_afresh() -> None:
    from accelerate.state import AcceleratorState, GradientState

    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        del os.environ[name]
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    home = "transformers.integrations.deepspeed" if holds("transformers>=4.33") else "transformers.deepspeed"
    importlib.import_module(home).unset_hf_deepspeed_config()


def zero_config(stage: int, **settings: Any) -> dict[str, Any]:
    """Small buckets: the default ones take gigabytes. Under ZeRO-3, even the smallest parameter is partitioned."""
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000, "overlap_comm": False}
    if stage == 3:
        zero.update(stage3_prefetch_bucket_size=0, stage3_param_persistence_threshold=0)
    base = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    return {**base, "zero_optimization": {**zero, **settings.pop("zero", {})}, **settings}


def engine_for(model: nn.Module, stage: int, **settings: Any) -> Any:
    import deepspeed

    return deepspeed.initialize(model=model, optimizer=sgd(model), config=zero_config(stage, **settings))[0]


def own_share(rows: torch.Tensor, device: str) -> torch.Tensor:
    """This rank's part of a batch."""
    return rows.chunk(torch.distributed.get_world_size())[torch.distributed.get_rank()].to(device)
