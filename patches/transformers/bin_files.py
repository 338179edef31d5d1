"""transformers 5 writes only safetensors, and ignores `safe_serialization=False` and `save_safetensors=False`.

A script that asks for `.bin` files and then opens them finds none. The files are converted after the save, with the
tied weights under each of their names, as `load_state_dict` needs them.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer

PATCH = Patch(
    summary="Write .bin files when safe_serialization or save_safetensors is False.",
    kind="silent",
    when=("transformers>=5.0",),
    module="transformers.modeling_utils",
    symptom="No such file or directory",
    remedy="Open the safetensors files instead.",
    upstream=("huggingface/transformers#42904",),
    also=("transformers.trainer",),
    cost="Each such file is written twice.",
    needs=("accelerate",),
)

say = announcer(__name__)
WEIGHTS = re.compile(r"(adapter_)?model(\.\w+)?(-\d+-of-\d+)?\.safetensors(\.index(\.\w+)?\.json)?")


def apply(edit: Editor) -> None:
    edit.wrap("PreTrainedModel.save_pretrained", save_as_bin)
    edit.also("transformers.trainer", lambda there: there.wrap("Trainer._save", save_trainers_model_as_bin))


def save_as_bin(original: Original, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.pop("safe_serialization", True) is not False:
        return original(model, save_directory, *args, **kwargs)
    before, state = stamps(Path(save_directory)), kwargs.get("state_dict") or model.state_dict()
    aliases = aliases_in(state)
    if aliases and len(args) < 2:  # safetensors refuses sharing that the model hasn't declared
        kwargs["state_dict"] = {name: tensor for name, tensor in state.items() if name not in aliases}
    result = original(model, save_directory, *args, **kwargs)
    is_main = args[0] if args else kwargs.get("is_main_process", True)
    if getattr(model, "should_save_on_this_rank", bool)(is_main):
        convert(Path(save_directory), before, aliases)
    return result


def save_trainers_model_as_bin(
    original: Original, trainer: Any, output_dir: Any = None, state_dict: Any = None
) -> None:
    if vars(trainer.args).get("save_safetensors") is not False or not trainer.args.should_save:
        return original(trainer, output_dir, state_dict)  # type: ignore[no-any-return]
    folder = Path(output_dir or trainer.args.output_dir)
    before, aliases = stamps(folder), aliases_in(state_dict or trainer.model.state_dict())
    original(trainer, output_dir, state_dict)
    convert(folder, before, aliases)


def aliases_in(state: dict[str, Any]) -> dict[str, str]:
    """Each later name of a tensor, with its first."""
    plain = {name: t for name, t in state.items() if type(t) is torch.Tensor and not t.is_meta and t.numel()}
    places = {name: (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.device) for name, tensor in plain.items()}
    first = {place: name for name, place in reversed(places.items())}
    return {name: first[place] for name, place in places.items() if first[place] != name}


def stamps(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.glob("*.safetensors*") if WEIGHTS.fullmatch(path.name)}


def convert(folder: Path, before: dict[Path, int], aliases: dict[str, str]) -> None:
    """Each file is removed only when its replacement is whole."""
    from safetensors.torch import load_file

    for path in [path for path, stamp in sorted(stamps(folder).items()) if before.get(path) != stamp]:
        target = path.with_name(bin_name(path.name))
        if path.suffix == ".json":
            index = json.loads(path.read_text(encoding="utf-8"))
            index["weight_map"] = with_aliases({k: bin_name(v) for k, v in index["weight_map"].items()}, aliases)
            target.write_text(json.dumps(index, indent=2), encoding="utf-8")
        else:
            torch.save(with_aliases(load_file(path), aliases), target)
        path.unlink()
        say("weights are written as .bin files, as asked; transformers itself now writes only safetensors.")


def with_aliases(found: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    found = {**{first: found[later] for later, first in aliases.items() if later in found}, **found}
    return {**{later: found[first] for later, first in aliases.items() if first in found}, **found}


def bin_name(name: str) -> str:
    return re.sub("^model", "pytorch_model", name).replace(".safetensors", ".bin")


def reproduce(device: str, folder: Path) -> None:
    from transformers import Trainer, TrainingArguments

    from compatshim.proof import models, oracle

    model = models.llama(tie_word_embeddings=True).to(device)
    model.save_pretrained(folder / "sharded", safe_serialization=False, max_shard_size="8KB")
    assert (
        len(set(json.loads((folder / "sharded/pytorch_model.bin.index.json").read_text())["weight_map"].values())) > 1
    )
    assert oracle.distance(oracle.weights(type(model).from_pretrained(folder / "sharded")), oracle.weights(model)) == 0
    args = TrainingArguments(str(folder), use_cpu=device == "cpu", max_steps=1, save_steps=1, save_safetensors=False)
    Trainer(model, args, train_dataset=models.dataset(8)).train()
    fresh = models.llama(tie_word_embeddings=True)
    fresh.load_state_dict(torch.load(folder / "checkpoint-1/pytorch_model.bin", weights_only=True))
    assert oracle.distance(oracle.weights(fresh), oracle.weights(model)) == 0 and not list(
        folder.rglob("*.safetensors*")
    )
