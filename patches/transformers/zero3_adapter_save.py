"""Under ZeRO-3, unless the config lets it gather the whole model, Trainer writes an adapter file with no weights.

The adapter alone is small enough to gather, so peft saves it on every rank first, and the empty save is left out.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer

from .._shadow import shadowed

PATCH = Patch(
    summary="Have Trainer save the adapter under ZeRO-3 without gathering the whole model.",
    kind="silent",
    when=("transformers>=4.31,<5.0", "deepspeed", "peft>=0.5"),
    module="transformers.trainer",
    symptom="is not the adapter that was trained",
    remedy="Set stage3_gather_16bit_weights_on_model_save in the DeepSpeed config, or upgrade to transformers 5.",
    upstream=("huggingface/trl#4416", "huggingface/peft#2892"),
    cost="Under ZeRO-3 only: one gather of the adapter at each save.",
    needs=("accelerate",),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer.save_model", save_the_adapter_first)


def save_the_adapter_first(
    original: Original, trainer: Any, output_dir: str | None = None, *args: Any, **kwargs: Any
) -> Any:
    engine, model = trainer.deepspeed, trainer.model
    partitioned = trainer.is_deepspeed_enabled and engine is not None and engine.zero_optimization_stage() == 3
    if not partitioned or engine.zero_gather_16bit_weights_on_model_save() or not hasattr(model, "active_peft_config"):
        return original(trainer, output_dir, *args, **kwargs)
    model.save_pretrained(
        trainer.args.output_dir if output_dir is None else output_dir,
        safe_serialization=getattr(trainer.args, "save_safetensors", True),
        is_main_process=trainer.args.should_save,
    )
    say("the adapter is gathered and saved; without that, Trainer would write it empty under this ZeRO-3 config.")
    save = model.save_pretrained

    def save_unless_empty(*args: Any, **kwargs: Any) -> None:
        if kwargs.get("state_dict") != {}:
            save(*args, **kwargs)

    with shadowed(model, "save_pretrained", save_unless_empty):
        return original(trainer, output_dir, *args, **kwargs)


def reproduce(device: str, folder: Path) -> None:
    import torch

    from compatshim.proof import adapters, models, oracle, reentry
    from compatshim.proof.setups import Setup, start_afresh

    setup = Setup("zero3", lora=True)
    twin = setup.model()
    oracle.plain_loop(twin, reentry.batches(), models.causal_loss)
    saving = {"save_strategy": "steps", "save_steps": reentry.STEPS}
    trainer = reentry.InOrderTrainer(setup.model(), setup.arguments(device, folder, max_steps=reentry.STEPS, **saving))
    trainer.train()
    trainer.save_model()
    torch.distributed.barrier()
    start_afresh()
    for saved in (folder, folder / f"checkpoint-{reentry.STEPS}"):
        adapters.assert_holds(saved, adapters.logits(twin))
