"""DDPOTrainer and AlignPropTrainer call `save_state` on rank 0 only, but it waits for every rank.

Their hooks for saving and loading also expect a list of weights that accelerate leaves empty under DeepSpeed.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from ._diffusion import wrap_both

PATCH = Patch(
    summary="Let DDPO and AlignProp write their periodic checkpoint on several ranks and under DeepSpeed.",
    kind="crash",
    when=("trl>=0.5,<0.24",),
    module="trl",
    also=("trl.trainer.alignprop_trainer", "trl.trainer.ddpo_trainer"),
    symptom="rank 1 took no part",
    remedy="Set save_freq above num_epochs, and save at the end.",
    cost="Every rank takes part in the save.",
    needs=("diffusers", "peft", "deepspeed", "trl>=0.9.4,<0.24"),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    wrap_both(
        edit, step=save_on_every_rank, _save_model_hook=save_the_unwrapped_model, _load_model_hook=load_if_left_to_us
    )


def save_on_every_rank(original: Original, trainer: Any, epoch: int, *args: Any, **kwargs: Any) -> Any:
    result = original(trainer, epoch, *args, **kwargs)  # on rank 0, its last act is the save
    if epoch != 0 and epoch % trainer.config.save_freq == 0 and not trainer.accelerator.is_main_process:
        took_effect()
        trainer.accelerator.save_state()
    return result


def save_the_unwrapped_model(
    original: Original, trainer: Any, models: list[Any], weights: list[Any], output_dir: str
) -> None:
    unwrapped = [trainer.accelerator.unwrap_model(model) for model in models]
    if not weights or unwrapped != models:
        took_effect()
    to_pop = weights or [None]
    if trainer.accelerator.is_main_process:
        original(trainer, unwrapped, to_pop, output_dir)
    elif any(hasattr(parameter, "ds_id") for parameter in unwrapped[0].parameters()):
        with tempfile.TemporaryDirectory() as unused:  # rank 0 needs this rank's help to gather under ZeRO-3
            original(trainer, unwrapped, to_pop, unused)
    else:
        to_pop.pop()


def load_if_left_to_us(original: Original, trainer: Any, models: list[Any], input_dir: str) -> None:
    if not models:
        took_effect()
    if models:  # DeepSpeed has loaded its own checkpoint, and leaves none
        original(trainer, models, input_dir)


def reproduce(device: str, folder: Path) -> None:
    import torch
    from accelerate.utils import DeepSpeedPlugin
    from safetensors.torch import load_file

    from compatshim.proof import diffusion
    from compatshim.proof.oracle import each
    from compatshim.proof.setups import start_afresh, zero_config

    def build(kind: str, stage: int, output: Path, **settings: Any) -> Any:
        start_afresh()
        config = zero_config(stage, gradient_accumulation_steps="auto")
        options = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config)} if stage else {}
        return diffusion.trainer(kind, output, epochs=2, save_freq=1, accelerator_kwargs=options, **settings)

    for kind, stage in each(("DDPO", 0), ("DDPO", 2), ("AlignProp", 1)):
        output = folder / f"{kind}-{stage}"
        trainer = build(kind, stage, output)
        trainer.train()
        assert trainer.accelerator.save_iteration == 1, "rank 1 took no part in the save, so rank 0 waits for ever"
        torch.distributed.barrier()
        trained = diffusion.flat(trainer.adapter).cpu()
        saved = load_file(output / "checkpoints/checkpoint_0/pytorch_lora_weights.safetensors")
        assert torch.equal(diffusion.flat(saved.values()).sort().values, trained.sort().values), (
            "another adapter was saved"
        )
        if stage:
            resumed = build(kind, stage, output, resume_from=str(output / "checkpoints"))
            assert torch.equal(diffusion.flat(resumed.adapter).cpu(), trained), "another adapter was loaded"
