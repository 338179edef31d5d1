"""Short LoRA runs that give the same losses on every release, each written as that release's users would.

Weights are drawn by name, every step sees all the rows, and Adam's epsilon is large, so that a wrongly scaled gradient
and a lost optimizer state both show in the losses.
"""

from __future__ import annotations

import sys
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compatshim.proof import models
from compatshim.versions import holds

STEPS, SAVED_AT, ROWS = 4, 2, 4
RATE, EPSILON, BETA = 0.3, 1.0, 0.5
TOLERANCE = 2e-3
WORDS = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, models.VOCABULARY))]
PROMPT = 4  # tokens


def run(kind: str, device: str, folder: Path) -> list[float]:
    """Train and save; resume from the middle; evaluate; load the adapter again. Returns every loss on the way."""
    first = trainer(kind, device, folder / kind)
    first.train()
    second = trainer(kind, device, folder / kind / "resumed")
    second.train(resume_from_checkpoint=str(folder / kind / f"checkpoint-{SAVED_AT}"))
    second.save_model(str(folder / kind / "final"))
    losses = logged(first) + logged(second)[SAVED_AT:] + [second.evaluate()["eval_loss"]]
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        _forget_deepspeed()
    from peft import PeftModel

    return [*losses, _loss(kind, PeftModel.from_pretrained(_base(), str(folder / kind / "final")).cpu()).item()]


def plain_losses(kind: str, idle_steps: int = 0) -> list[float]:
    """What `run` must return, from a plain PyTorch loop. Old DeepSpeed starts with a step on zero gradients."""
    model, losses = _drawn(models.with_lora(_base())), []
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], eps=EPSILON)
    for _ in range(idle_steps):
        (0 * _loss(kind, model)).backward()
        optimizer.step()
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
        loss = _loss(kind, model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return [*losses, *losses[SAVED_AT:], *[_loss(kind, model).item()] * 2]


def same(losses: list[float], right: list[float]) -> bool:
    return len(losses) == len(right) and all(abs(a - b) < TOLERANCE for a, b in zip(losses, right))


def check(kind: str, device: str, folder: Path) -> None:
    losses, right = run(kind, device, folder), plain_losses(kind)
    assert same(losses, right), f"the {kind} losses differ from a plain loop's: {losses}, not {right}"


def trainer(kind: str, device: str, folder: Path) -> Any:
    """`kind` is trainer, zero2, zero3, sft or dpo."""
    import transformers

    _forget_deepspeed()
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    model = _base()
    if ranks == 1:
        model.save_pretrained(folder / "base")
        model = transformers.AutoModelForCausalLM.from_pretrained(str(folder / "base"))
    model = _drawn(models.with_lora(model, task_type="CAUSAL_LM"))
    settings = _settings(kind, device, folder, ranks)
    if kind in ("sft", "dpo"):
        return (_sft if kind == "sft" else _dpo)(model, settings)
    rows = [{"input_ids": row, "labels": models.labels_for(row)} for row in _rows(0)]
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    (arguments,) = parser.parse_dict({**settings, "label_names": ["labels"]})
    return transformers.Trainer(model=model, args=arguments, train_dataset=rows, eval_dataset=rows)


def tokenizer() -> Any:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=["input_ids", "attention_mask"], **special)


def _settings(kind: str, device: str, folder: Path, ranks: int) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "output_dir": str(folder),
        "max_steps": STEPS,
        "save_steps": SAVED_AT,
        "per_device_train_batch_size": ROWS // 2 // ranks,
        "per_device_eval_batch_size": ROWS // ranks,
        "gradient_accumulation_steps": 2,
        "optim": "adamw_torch",
        "learning_rate": RATE,
        "adam_epsilon": EPSILON,
        "max_grad_norm": 1000.0,
        "logging_steps": 1,
        "report_to": [],
        "disable_tqdm": True,
        "bf16": False,
        "gradient_checkpointing": False,
    }
    if kind.startswith("zero"):
        from compatshim.proof.setups import zero_config

        batches = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        automatic = dict.fromkeys((*batches, "gradient_clipping"), "auto")
        zero = {"stage3_prefetch_bucket_size": "auto", "stage3_gather_16bit_weights_on_model_save": True}
        stage = int(kind[-1])
        settings["deepspeed"] = zero_config(stage, zero=zero if stage == 3 else {}, **automatic)
    elif device == "cpu":
        settings["use_cpu" if holds("transformers>=4.32") else "no_cuda"] = True
    return settings


def _sft(model: nn.Module, settings: dict[str, Any]) -> Any:
    import datasets
    import transformers
    import trl

    data = datasets.Dataset.from_dict({"text": [_text(row) for row in _rows(0)]})
    options = {"dataset_text_field": "text", "max_length" if holds("trl>=0.16") else "max_seq_length": 16}
    if holds("trl>=0.9"):
        options = {"args": trl.SFTConfig(**settings, **options)}
    else:
        options["args"] = transformers.TrainingArguments(**settings)
    made = trl.SFTTrainer(model=model, train_dataset=data, eval_dataset=data, **_tokenizer_keyword(), **options)
    collate = made.data_collator

    def mask_first_label(rows: list[Any]) -> Any:
        batch = collate(rows)
        batch["labels"] = models.labels_for(batch["labels"])
        return batch

    made.data_collator = mask_first_label
    return made


def _dpo(model: nn.Module, settings: dict[str, Any]) -> Any:
    import datasets
    import transformers
    import trl

    first = int(holds("trl>=0.7.5,<0.9"))  # these add <s> even to a prompt that has it; all add </s>
    chosen, rejected = _rows(0), _rows(1)
    data = datasets.Dataset.from_dict(
        {
            "prompt": [_text(row[first:PROMPT]) for row in chosen],
            "chosen": [" " + _text(row[PROMPT:-1]) for row in chosen],
            "rejected": [" " + _text(row[PROMPT:-1]) for row in rejected],
        }
    )
    options: dict[str, Any] = {"beta": BETA, "max_length": 16}
    if holds("trl>=0.9"):
        options = {"args": trl.DPOConfig(**settings, **options, remove_unused_columns=False)}
    else:
        options["args"] = transformers.TrainingArguments(**settings)
    return trl.DPOTrainer(model, _base(), train_dataset=data, eval_dataset=data, **_tokenizer_keyword(), **options)


def _tokenizer_keyword() -> dict[str, Any]:
    return {"processing_class" if holds("trl>=0.12") else "tokenizer": tokenizer()}


def _rows(answer: int) -> torch.Tensor:
    """Rows from <s> to </s>. The prompts are the same for every `answer`."""
    drawn = torch.randint(3, models.VOCABULARY, (2, ROWS, 8), generator=torch.Generator().manual_seed(0))
    rows = torch.cat([drawn[0, :, :PROMPT], drawn[answer, :, PROMPT:]], dim=1)
    rows[:, 0], rows[:, -1] = WORDS.index("<s>"), WORDS.index("</s>")
    return rows


def _text(row: torch.Tensor) -> str:
    return " ".join(WORDS[token] for token in row.tolist())


def _base() -> nn.Module:
    return _drawn(models.llama(use_cache=True, num_hidden_layers=1, rms_norm_eps=1e-6))


def _drawn(model: nn.Module) -> nn.Module:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dim() == 2:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            parameter.data.copy_(0.3 * torch.randn(parameter.shape, generator=generator))
    return model


def _loss(kind: str, model: nn.Module) -> torch.Tensor:
    if kind != "dpo":
        return models.causal_loss(model, _rows(0))

    def preference(model: nn.Module) -> torch.Tensor:
        rows = torch.cat([_rows(0), _rows(1)])
        scores = model(input_ids=rows)[0][:, PROMPT - 1 : -1].log_softmax(-1).gather(-1, rows[:, PROMPT:, None])
        chosen, rejected = scores.sum((1, 2)).chunk(2)
        return chosen - rejected

    return -nn.functional.logsigmoid(BETA * (preference(model) - preference(_base()).detach())).mean()


def logged(trainer: Any) -> list[float]:
    return [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]


def _forget_deepspeed() -> None:
    """After a ZeRO-3 run, transformers would partition every model that is built."""
    if torch.distributed.is_initialized():
        import transformers.trainer
        from accelerate.state import AcceleratorState

        AcceleratorState._reset_state(reset_partial_state=True)
        sys.modules[transformers.trainer.deepspeed_init.__module__].unset_hf_deepspeed_config()
