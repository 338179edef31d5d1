"""Run by test_old_trl.py: each of trl's trainers as a script for trl 0.8 builds it. It prints two losses of each."""

import json

import torch
import transformers
import trl
from datasets import Dataset

from compatshim.proof import models, texts

SETTINGS = {"output_dir": "out", "use_cpu": True, "max_steps": 2, "logging_steps": 1, "save_strategy": "no"}
SETTINGS |= {"report_to": [], "per_device_train_batch_size": 4, "learning_rate": 0.01}
PAIRED = {**SETTINGS, "remove_unused_columns": False}
LIMITS = {"max_length": 9, "max_prompt_length": 4}
PAIRS = {"prompt": texts.SENTENCES, "chosen": [" yes the old tree"] * 4, "rejected": [" no"] * 4}


def data(columns):
    return {"train_dataset": Dataset.from_dict(columns), "tokenizer": texts.tokenizer()}


def sft(packing):
    old = {"dataset_text_field": "text", "max_seq_length": 6, "packing": packing, **data({"text": texts.SENTENCES})}
    return trl.SFTTrainer(models.llama(), transformers.TrainingArguments(**SETTINGS), **old)


def dpo():
    args = transformers.TrainingArguments(**PAIRED)
    return trl.DPOTrainer(models.llama(), models.llama(), args=args, beta=0.3, **LIMITS, **data(PAIRS))


def reward():
    base, columns = models.llama(num_labels=1, pad_token_id=texts.PAD), {}
    model = transformers.LlamaForSequenceClassification(base.config)
    model.model, model.score.weight.data = base.model, torch.linspace(-1, 1, base.config.hidden_size)[None]
    for side, answer in {"chosen": " yes", "rejected": " no"}.items():
        rows = columns[f"input_ids_{side}"] = [texts.ids(prompt + answer) for prompt in texts.SENTENCES]
        columns[f"attention_mask_{side}"] = [[1] * len(row) for row in rows]
    return trl.RewardTrainer(model, transformers.TrainingArguments(**PAIRED), max_length=20, **data(columns))


def kto():
    rows = {"prompt": texts.SENTENCES, "completion": [" yes the", " no", " a cat", " red"], "label": [True, False] * 2}
    return trl.KTOTrainer(models.llama(), models.llama(), trl.KTOConfig(**PAIRED, **LIMITS), **data(rows))


def cpo():
    return trl.CPOTrainer(models.llama(), trl.CPOConfig(**PAIRED, **LIMITS), **data(PAIRS))


def losses(trainer):
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


found = {"sft": losses(sft(packing=False)), "packed": losses(sft(packing=True))}
print(json.dumps({**found, **{build.__name__: losses(build()) for build in (dpo, reward, kto, cpo)}}))
