"""accelerate takes DeepSpeed's micro batch only from the config's own key, or from a DataLoader's `batch_size`.

It fails although the size follows from `train_batch_size`, or from the loader's batch sampler.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from ._batch_sizes import ACCUMULATION, MICRO, TOTAL, loader_sizes, number, remaining_factor

PATCH = Patch(
    summary="Derive DeepSpeed's micro batch from train_batch_size or a batch sampler.",
    kind="crash",
    when=("accelerate>=0.21", "deepspeed"),
    module="accelerate.accelerator",
    symptom="has `None` as batch size",
    errors=("has `None` as batch size",),
    remedy="Set train_micro_batch_size_per_gpu to a number in the DeepSpeed config.",
    upstream=("huggingface/accelerate#841",),
    needs=("transformers",),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Accelerator._prepare_deepspeed", fill_in_the_micro_batch)


def fill_in_the_micro_batch(original: Original, accelerator: Any, *objects: Any) -> Any:
    plugin = accelerator.state.deepspeed_plugin
    config = plugin.deepspeed_config
    stated = [item.batch_size for item in objects if hasattr(item, "batch_size")]
    accelerate_finds_it = config.get(MICRO) == "auto" and stated and all(stated)
    if config.get(MICRO) in (None, "auto") and not accelerate_finds_it and splits_only_data(accelerator, config):
        total, sizes = number(config, TOTAL), loader_sizes(objects)
        if total is not None or sizes:
            took_effect()
        if total is not None:
            accumulation = number(config, ACCUMULATION) or accelerator.gradient_accumulation_steps
            config[MICRO] = remaining_factor(total, accumulation, accelerator.num_processes)
        elif sizes:
            size = min(sizes) if plugin.is_train_batch_min else max(sizes)
            config[MICRO] = size // accelerator.num_processes if accelerator.split_batches else size
    return original(accelerator, *objects)


def splits_only_data(accelerator: Any, config: dict[str, Any]) -> bool:
    """Under tensor or sequence parallelism, the ranks are not the factor in train_batch_size."""
    other = ("tensor_parallel", "sequence_parallel_size", "data_parallel_size")
    return not any(map(config.get, other)) and not getattr(accelerator, "parallelism_config", None)


def reproduce(device: str, folder: Path) -> None:
    from accelerate import Accelerator
    from accelerate.utils import DeepSpeedPlugin

    from compatshim.proof import bare, oracle
    from compatshim.proof.setups import start_afresh

    def accelerator_with(**sizes: Any) -> Any:
        start_afresh()
        return Accelerator(
            deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=bare.config(**sizes)), gradient_accumulation_steps=2
        )

    bare.check(accelerator_with(**{MICRO: "auto", TOTAL: "auto"}), device, bare.loader(batch_sampler=True))
    bare.check(accelerator_with(**{MICRO: "auto", TOTAL: 16}), device)
    bare.check(accelerator_with(**{MICRO: None, TOTAL: 16}), device)
    with oracle.stopped("train_batch_size=15", "2 ranks"):
        bare.check(accelerator_with(**{MICRO: None, TOTAL: 15}), device)
