"""Trainer saves weights under the names of the model's hub files, and resumes by the names in memory.

What doesn't match keeps its starting value, with only a warning: the experts of a mixture-of-experts model from 5.0,
and most of a vision-language model from 4.52. So do blocks that are compiled in only one of the two runs. The best
model is loaded in the same way. The weights are converted as `from_pretrained` would, and a checkpoint that leaves
trainable weights unfilled while it holds others is refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer, marker

from .._bad_files import weights_in
from .._shadow import shadowed
from ._saved_names import Loader, uncompiled

PATCH = Patch(
    summary="Restore experts and other renamed weights on resume and for the best model.",
    kind="silent",
    when=("transformers>=4.31", "torch>=2.0"),
    module="transformers.trainer",
    symptom=("times the uninterrupted run's", "went on without an error"),
    remedy="Load the checkpoint with from_pretrained, and resume with that model.",
    upstream=("huggingface/transformers#48805", "huggingface/transformers#48822"),
    cost="The saved tensors that need converting are held on the CPU until the last shard is read.",
    needs=("accelerate",),
)

say = announcer(__name__)
took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._load_from_checkpoint", resume)
    edit.wrap("Trainer._load_best_model", load_best)


def resume(original: Original, trainer: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> Any:
    return load_all(trainer, resume_from_checkpoint, lambda: original(trainer, resume_from_checkpoint, *args, **kwargs))


def load_best(original: Original, trainer: Any) -> Any:
    return load_all(trainer, trainer.state.best_model_checkpoint, lambda: original(trainer))


def load_all(trainer: Any, folder: str, load: Original) -> Any:
    """Trainer reads the files, with its own safety checks. What it can't place is put aside, and converted last."""
    model = trainer.model
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or hasattr(model, "peft_config"):
        return load()
    loader, aside = Loader(model), {}
    load_state_dict, report = model.load_state_dict, trainer._issue_warnings_after_load

    def load_matching(state: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        aside.update({key: tensor for key, tensor in state.items() if not loader.loads_as_it_is(key)})
        converted = {key for key in aside if key in loader.own}
        matching = {key: value for key, value in state.items() if key not in converted} if converted else state
        return load_state_dict(matching, *args, **kwargs)

    def convert_the_rest(result: Any) -> None:
        skipped = {*result.unexpected_keys, *loader.own}  # a model's own load hooks may have placed the others
        wanted = {key: tensor for key, tensor in aside.items() if key in skipped}
        filled, unplaced = loader.load(wanted) if wanted else ([], [])
        absent = set(result.missing_keys)
        present = {id(t) for t in filled} | {id(t) for key, t in loader.own.items() if key not in absent}
        missing = [key for key in result.missing_keys if id(loader.own.get(key)) not in present]
        lost = [key for key in missing if getattr(loader.own.get(key), "requires_grad", False)]
        if lost and unplaced:
            took_effect()
            raise RuntimeError(
                f"compatshim: {weights_in(folder)} is not of this model: it lacks {len(lost)} trainable weights, "
                f"such as {uncompiled(lost[0])}, and holds {len(unplaced)} others, such as {unplaced[0]}."
            )
        if filled:
            say(f"{len(filled)} weights are saved under other names, which Trainer would skip; they are now loaded.")
        report(type(result)(missing, unplaced) if filled else result)

    with (
        shadowed(model, "load_state_dict", load_matching),
        shadowed(trainer, "_issue_warnings_after_load", convert_the_rest),
    ):
        return load()


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import oracle, resumes, training
    from compatshim.versions import holds

    def many_experts() -> Any:
        return resumes.loaded_mixtral(num_local_experts=11)  # by name, expert 10 comes before expert 2

    def in_shards(checkpoint: Path) -> None:
        model = type(many_experts()).from_pretrained(checkpoint)
        model.save_pretrained(folder / "shards", max_shard_size="9KB")
        (checkpoint / "model.safetensors").unlink()
        for shard in (folder / "shards").glob("model*"):
            shard.rename(checkpoint / shard.name)

    def of_another_model(checkpoint: Path) -> None:
        training.small_bert().save_pretrained(checkpoint)

    short: dict[str, Any] = {"stops": [1], "max_steps": 2}
    if holds("transformers>=4.36"):
        for name, tamper in oracle.each(("whole", None), ("sharded", in_shards)):
            resumes.trainer_resume(device, folder / name, model=many_experts, tamper=tamper, **short).require()
        trainer = resumes.trainer_for(device, folder, "ddp", many_experts, 4, max_steps=2)
        trainer.train()
        trainer.state.best_model_checkpoint = str(folder / "checkpoint-1")
        trainer._load_best_model()
        best = oracle.weights(type(trainer.model).from_pretrained(folder / "checkpoint-1"))
        assert oracle.distance(oracle.weights(trainer.model), best) == 0, "the best model was not loaded"
    if holds("transformers>=4.52"):
        resumes.trainer_resume(device, folder / "vision", model=resumes.small_llava, **short).require()
    with oracle.stopped("is not of this model"):
        resumes.trainer_resume(device, folder / "foreign", tamper=of_another_model, **short)
