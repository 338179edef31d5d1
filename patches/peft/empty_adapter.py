"""peft writes an adapter file with no weights in it, and loads a file of which no key matches, without an error."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer, marker

from .. import _ranks
from ._layers import active_adapters

PATCH = Patch(
    summary="Stop a save that would write an empty adapter, and a load that matches no key.",
    kind="guard",
    when=("peft>=0.5",),
    module="peft.utils.save_and_load",
    also=("peft.peft_model",),
    symptom="it went on without an error",
    remedy="Save from the PeftModel that was trained, and load into the same architecture.",
    upstream=("huggingface/peft#286",),
    needs=("transformers",),
)

say = announcer(__name__)
took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("set_peft_model_state_dict", refuse_an_empty_load)
    # That module's binding serves save_pretrained alone.
    edit.also("peft.peft_model", lambda there: there.wrap("get_peft_model_state_dict", refuse_an_empty_save))


def refuse_an_empty_save(original: Original, model: Any, state_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
    picked = original(model, state_dict, *args, **kwargs)
    hollow = [name for name, value in picked.items() if tuple(getattr(value, "shape", ())) == (0,)]
    if hollow and _ranks.rank() == 0:
        took_effect()
        raise ValueError(
            f"compatshim: the adapter file would hold zero-length tensors, such as {hollow[0]}, because the weights "
            "are sharded. Pass state_dict=accelerator.get_state_dict(model), calling that on every rank."
        )
    if not picked and state_dict is not None and not state_dict:
        # Trainer passes {} on purpose, next to a sharded checkpoint; an error here would lose that too.
        say(
            "the adapter file is being written empty, because the state dict is. Under ZeRO-3, set "
            "stage3_gather_16bit_weights_on_model_save, or call model.save_pretrained() on every rank.",
            advice=True,
        )
    elif not picked and kwargs.get("adapter_name", "default") not in active_adapters(model):
        say(
            f"the inactive adapter '{kwargs.get('adapter_name')}' is being written empty: the state dict lacks it.",
            advice=True,
        )
    elif not picked and _ranks.rank() == 0:
        took_effect()
        example = f", whose keys look like {next(iter(state_dict))}" if state_dict else ""
        raise ValueError(
            f"compatshim: the adapter file would hold no weights: none of the adapter's is in the state dict{example}. "
            "Save the PeftModel before merging it, and leave state_dict out."
        )
    return picked


def refuse_an_empty_load(
    original: Original, model: Any, peft_model_state_dict: Any, adapter_name: str = "default", *args: Any, **kwargs: Any
) -> Any:
    keys = list(peft_model_state_dict)
    result = original(model, peft_model_state_dict, adapter_name, *args, **kwargs)
    if hasattr(model.peft_config[adapter_name], "num_virtual_tokens"):  # peft loads prompts by itself, and strictly
        return result
    if not keys and _ranks.rank() == 0:  # under FSDP2 the other ranks are given nothing
        took_effect()
        raise ValueError(f"compatshim: the file for the adapter '{adapter_name}' holds no weights; it was saved empty.")
    if keys and len(result.unexpected_keys) >= len(keys):
        took_effect()
        raise ValueError(
            f"compatshim: none of the {len(keys)} keys for the adapter '{adapter_name}' matches this model, so nothing "
            f"was loaded. They look like {keys[0]}. Load it into the model class that it was trained on."
        )
    return result


def reproduce(device: str, folder: Path) -> None:
    import copy

    from peft import PeftModel

    from compatshim.proof import adapters, models, oracle

    model = models.with_lora(models.llama()).to(device)
    model.save_pretrained(str(folder))
    with oracle.stopped("would hold no weights", "model.embed_tokens.weight"):
        model.save_pretrained(str(folder), state_dict=models.llama().state_dict())
    with oracle.stopped("zero-length tensors"):
        model.save_pretrained(
            str(folder), state_dict={key: value.new_empty(0) for key, value in model.state_dict().items()}
        )
    adapters.assert_holds(folder, adapters.logits(model))

    with oracle.stopped("none of the 8 keys"):
        PeftModel.from_pretrained(models.llama().model, str(folder))
    trained = model.state_dict()
    model.add_adapter("reference", copy.deepcopy(model.peft_config["default"]))
    with oracle.told("inactive adapter 'reference'"):
        model.save_pretrained(str(folder), state_dict=trained)
    with oracle.told("being written empty"):
        model.save_pretrained(str(folder), state_dict={})
    with oracle.stopped("saved empty"):
        PeftModel.from_pretrained(models.llama(), str(folder))
