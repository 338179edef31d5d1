"""DDPOTrainer and AlignPropTrainer prepare no DataLoader, so accelerate can't tell DeepSpeed the micro batch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from ._diffusion import wrap_both

PATCH = Patch(
    summary="Give DeepSpeed the batch size of DDPO or AlignProp when the config has none.",
    kind="crash",
    when=("trl>=0.5,<0.24", "deepspeed"),
    module="trl",
    also=("trl.trainer.alignprop_trainer", "trl.trainer.ddpo_trainer"),
    symptom="train_micro_batch_size_per_gpu",
    remedy="Set train_micro_batch_size_per_gpu to a number in the DeepSpeed config.",
    upstream=("huggingface/trl#2388",),
    needs=("diffusers", "peft", "trl>=0.9.4,<0.24"),
    ranks=2,
    harness="deepspeed",
)

took_effect = marker(__name__)

MICRO = "train_micro_batch_size_per_gpu"


def apply(edit: Editor) -> None:
    wrap_both(edit, _setup_optimizer=fill_in_the_micro_batch)  # the last thing that they do before prepare()


def fill_in_the_micro_batch(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    if plugin is not None:
        config = plugin.deepspeed_config
        if config.get(MICRO, "auto") == "auto" and config.get("train_batch_size", "auto") == "auto":
            took_effect()
            config[MICRO] = trainer.config.train_batch_size
        if config.get("gradient_clipping") == "auto":  # DeepSpeed does the clipping, and accelerate would put 1.0
            took_effect()
            config["gradient_clipping"] = trainer.config.train_max_grad_norm
    return original(trainer, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    from accelerate.utils import DeepSpeedPlugin

    from compatshim.proof import diffusion
    from compatshim.proof.setups import Setup, start_afresh, zero_config

    automatic = {MICRO: "auto", "gradient_accumulation_steps": "auto", "gradient_clipping": "auto"}
    for kind in ("DDPO", "AlignProp"):
        start_afresh()
        plugin = DeepSpeedPlugin(hf_ds_config=zero_config(2, **automatic))
        trainer = diffusion.trainer(kind, folder / kind, accelerator_kwargs={"deepspeed_plugin": plugin})
        diffusion.train_and_check(trainer)
        assert trainer.accelerator._models[0].gradient_clipping() == trainer.config.train_max_grad_norm

    Setup("zero1").arguments(device, folder, per_device_train_batch_size=8)  # as in a script that parses both
    trainer = diffusion.trainer("DDPO", folder / "after-arguments")
    diffusion.train_and_check(trainer)
    (engine,) = trainer.accelerator._models
    assert (engine.zero_optimization_stage(), engine.train_micro_batch_size_per_gpu()) == (1, 2)
