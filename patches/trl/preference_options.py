"""trl's preference trainers and GRPOTrainer no longer act on several options that older scripts set.

`max_prompt_length` and `max_completion_length` cut the rows again, where trl now drops a row with a long prompt.
For an old script, DPO's reference is again a copy of the model in memory, or the model without its adapter, and
`label_smoothing` smooths the sigmoid loss, where trl now ignores it.
"""

from __future__ import annotations

import functools
import importlib
import sys
from pathlib import Path
from typing import Any

from compatshim import era, versions
from compatshim.patch import Editor, Original, Patch, announcer, marker

from .._shadow import shadowed
from ._calls import by_name, is_defined_in, is_peft
from ._preference_rows import cut_before_joining, cut_joined, cut_rows, cuts_only_long_rows

PATCH = Patch(
    summary="Act on max_prompt_length, label_smoothing and the reference model as older trl did.",
    kind="silent",
    when=("trl>=0.27",),
    module="trl",
    symptom=("other rows", "another loss"),
    remedy="Cut the prompts in the dataset, and pass ref_model.",
    upstream=("huggingface/trl#4808",),
    also=(
        "trl.trainer.dpo_trainer",
        "trl.trainer.kto_trainer",
        "trl.trainer.grpo_trainer",
        "trl.experimental.orpo.orpo_trainer",
        "trl.experimental.cpo.cpo_trainer",
        "trl.experimental.kto.kto_trainer",
    ),
    needs=("transformers", "datasets"),
)

say = announcer(__name__)
took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    edit.also("trl.trainer.kto_trainer", restore_for_kto)
    edit.also("trl.experimental.kto.kto_trainer", restore_for_kto)
    edit.also("trl.trainer.grpo_trainer", restore_for_grpo)
    if versions.holds("trl>=0.28"):
        edit.also(PATCH.also[3], lambda there: restore_without_a_reference(there, "ORPOTrainer"))
        edit.also(PATCH.also[4], lambda there: restore_without_a_reference(there, "CPOTrainer"))
    if versions.holds("trl>=0.29"):
        edit.also("trl.trainer.dpo_trainer", restore_for_dpo)


def restore_for_dpo(edit: Editor) -> None:
    edit.wrap("DPOTrainer.__init__", choose_the_reference)
    edit.wrap("DPOTrainer.__init__", smooth_the_labels)
    edit.wrap("DPOTrainer._prepare_dataset", cut_to_the_limits)


def restore_for_kto(edit: Editor) -> None:
    def cut_in_the_constructor(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        config = by_name(original, args, kwargs).get("args")
        limit, side = (getattr(config, "__dict__", {}).get(name) for name in ("max_prompt_length", "truncation_mode"))
        if not limit:
            return original(trainer, *args, **kwargs)  # type: ignore[no-any-return]
        say("rows are cut to max_prompt_length, which trl no longer has.")
        cutting = functools.partial(cut_before_joining, edit.module._process_tokens, limit, side == "keep_start")
        with shadowed(edit.module, "_process_tokens", cutting):
            original(trainer, *args, **kwargs)

    if not is_defined_in(edit.module, "KTOTrainer"):
        return
    if edit.has("_process_tokens"):  # until trl 1.2
        edit.wrap("KTOTrainer.__init__", cut_in_the_constructor)
    else:
        edit.wrap("KTOTrainer._prepare_dataset", cut_to_the_limits)
        edit.wrap("KTOTrainer.__init__", choose_the_reference)


def restore_for_grpo(edit: Editor) -> None:
    if edit.has("GRPOTrainer._tokenize_prompts"):
        edit.wrap("GRPOTrainer._tokenize_prompts", keep_the_prompts_end)
    else:
        edit.wrap("GRPOTrainer.__init__", say_that_prompts_stay_whole)


def say_that_prompts_stay_whole(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    if vars(trainer.args).get("max_prompt_length"):
        say("GRPO's prompts are not cut to max_prompt_length on this trl. Upgrade to trl 0.29.1.", advice=True)


def restore_without_a_reference(edit: Editor, trainer: str) -> None:
    edit.wrap(f"{trainer}.__init__", keep_the_config_at_hand)
    edit.wrap(f"{trainer}.tokenize_row", cut_the_joined_row)


def keep_the_config_at_hand(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    trainer.args = by_name(original, args, kwargs).get("args")  # rows are tokenized before Trainer stores it
    original(trainer, *args, **kwargs)


def cut_the_joined_row(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not vars(trainer.args).get("max_prompt_length") or trainer.is_encoder_decoder:
        return original(trainer, *args, **kwargs)
    with shadowed(trainer, "max_length", sys.maxsize):
        row = original(trainer, *args, **kwargs)
    say("rows are cut to max_prompt_length, which trl no longer has.")
    return cut_joined(row, trainer.args, trainer.max_length)


def choose_the_reference(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    call = by_name(original, args, kwargs)
    model, config = call.get("model"), call.get("args")
    if not era.predates("trl<0.29") or config is None:
        return original(trainer, **call)  # type: ignore[no-any-return]
    if vars(config).get("generate_during_eval"):
        say(
            "generate_during_eval has no counterpart, so no samples are logged. Use trl's LogCompletionsCallback.",
            advice=True,
        )
    if era.predates("trl<0.15") and "truncation_mode" in config.__dataclass_fields__:
        if config.truncation_mode != "keep_start":
            took_effect()
        config.truncation_mode = "keep_start"  # it was about the prompt then, and is about the whole row now
    if is_peft(model) and call.get("peft_config") is not None:
        took_effect()
        model = call["model"] = call["model"].merge_and_unload()
    if isinstance(call.get("ref_model"), str):
        took_effect()
        call["ref_model"] = load(call["ref_model"], vars(config).get("ref_model_init_kwargs"))
    alone = call.get("ref_model") is None and call.get("peft_config") is None and not isinstance(model, str)
    sharded = getattr(config.deepspeed_plugin, "zero_stage", 0) == 3
    if alone and not is_peft(model) and not config.precompute_ref_log_probs and not sharded:
        took_effect()
        call["ref_model"] = importlib.import_module("trl.models.utils").create_reference_model(model)
    if alone and is_peft(model):
        took_effect()
        # trl now adds a copy of the adapter as the reference. Where it finds none, it disables the adapter.
        with shadowed(model, "add_adapter", lambda *args: None), shadowed(model, "get_parameter", lambda name: Sink()):
            return original(trainer, **call)  # type: ignore[no-any-return]
    original(trainer, **call)


class Sink:
    """Takes the copy of an adapter's weight."""

    data = property(lambda self: self)

    def copy_(self, weight: object) -> None:
        pass


def smooth_the_labels(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """The robust loss with a smoothing of -e / (1 - 2e) is the sigmoid loss smoothed by e."""
    original(trainer, *args, **kwargs)
    smoothing = trainer.label_smoothing
    if era.predates("trl<0.29") and 0 < smoothing < 0.5 and set(trainer.loss_types) - {"sft"} == {"sigmoid"}:
        trainer.loss_types = ["robust" if name == "sigmoid" else name for name in trainer.loss_types]
        trainer.label_smoothing = -smoothing / (1 - 2 * smoothing)
        say("label_smoothing smooths the sigmoid loss, as it did before trl 0.29.")


def cut_to_the_limits(original: Original, trainer: Any, dataset: Any, tokenizer: Any, config: Any, name: str) -> Any:
    if not any(vars(config).get(limit) for limit in ("max_prompt_length", "max_completion_length")):
        return original(trainer, dataset, tokenizer, config, name)
    with shadowed(config, "max_length", None):  # or rows with a long prompt are dropped
        rows = original(trainer, dataset, tokenizer, config, name)
    say("rows are cut to max_prompt_length and max_completion_length, which trl no longer has.")
    return cut_rows(rows, config, only_if_too_long=cuts_only_long_rows() or hasattr(trainer, "calculate_KL"))


def keep_the_prompts_end(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    prompts, images, *rest = original(trainer, *args, **kwargs)
    limit = vars(trainer.args).get("max_prompt_length")
    if limit and max(map(len, prompts)) > limit:
        if images:
            raise ValueError("compatshim: a prompt with images is over max_prompt_length; shorten it in the dataset")
        say("prompts are cut to max_prompt_length, which trl no longer has.")
        prompts = [prompt[-limit:] for prompt in prompts]
    return (prompts, images, *rest)


def load(path: str, settings: Any) -> Any:
    return importlib.import_module("transformers").AutoModelForCausalLM.from_pretrained(path, **(settings or {}))


def reproduce(device: str, folder: Path) -> None:
    import torch
    from datasets import Dataset
    from transformers import TrainingArguments
    from trl import DPOTrainer, KTOConfig, KTOTrainer

    from compatshim.proof import models, texts

    def log_ratio(model: Any) -> torch.Tensor:
        rows = torch.tensor([texts.ids(f"red bird {answer} </s>") for answer in ("yes", "no")])
        chosen, rejected = model(rows).logits[:, 1:-1].log_softmax(-1).gather(-1, rows[:, 2:, None]).sum((1, 2))
        return chosen - rejected

    rows = Dataset.from_dict({"prompt": texts.SENTENCES[2:], "completion": [" yes", " no"], "label": [True, False]})
    config = KTOConfig(str(folder), use_cpu=device == "cpu", max_length=7, max_prompt_length=2, report_to=[])
    trainer = KTOTrainer(models.llama(), models.llama(), config, train_dataset=rows, tokenizer=texts.tokenizer())
    prompts = [row.get("prompt_ids") or row["prompt_input_ids"][1:] for row in trainer.train_dataset]  # less the BOS
    assert sorted(prompts) == [texts.ids("red bird"), texts.ids("old tree")], f"KTO has other rows: {prompts}"

    model = models.with_lora(models.llama(), task_type="CAUSAL_LM")
    margin = 2 * (log_ratio(model) - log_ratio(models.llama()))
    wanted = -(0.8 * torch.nn.functional.logsigmoid(margin) + 0.2 * torch.nn.functional.logsigmoid(-margin)).item()
    pairs = Dataset.from_dict({"prompt": texts.SENTENCES[1:3], "chosen": [" yes"] * 2, "rejected": [" no"] * 2})
    args = TrainingArguments(str(folder), use_cpu=device == "cpu", max_steps=1, save_strategy="no", report_to=[])
    old = {"tokenizer": texts.tokenizer(), "max_length": 6, "max_prompt_length": 2, "label_smoothing": 0.2, "beta": 2}
    trainer = DPOTrainer(model, args=args, train_dataset=pairs, **old)
    prompts = list(trainer.train_dataset["prompt_ids" if versions.holds("trl>=0.29") else "prompt_input_ids"])
    assert prompts == [texts.ids("a dog"), texts.ids("red bird")], f"it has other rows: {prompts}"
    trainer.train_dataset = trainer.train_dataset.select([1])
    loss = trainer.train().training_loss
    assert abs(loss - wanted) < 1e-4 and list(model.peft_config) == ["default"], f"another loss: {loss}, not {wanted}"
