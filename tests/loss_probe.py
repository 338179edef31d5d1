"""Run by test_losses.py on two ranks: losses that compatshim must correct, and losses that it must leave alone."""

import dataclasses
import json
import os
import traceback
from pathlib import Path

import torch

from compatshim.proof import losses, models, oracle, training
from compatshim.proof.losses import Loss
from compatshim.proof.setups import Setup
from compatshim.proof.training import OrderedTrainer, next_token_loss

STEPS = training.ACCUMULATION


def trainer_with(loss_of, **members):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return loss_of(self, model, inputs, num_items_in_batch)

    return type("Custom", (OrderedTrainer,), {"compute_loss": compute_loss, **members})


class ByArguments(OrderedTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return self.scaled(next_token_loss(model, inputs))

    def scaled(self, loss):
        return loss / self.args.gradient_accumulation_steps


class ByConstant(OrderedTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return next_token_loss(model, inputs) / STEPS


class WithTemperature(OrderedTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(input_ids=inputs["input_ids"]).logits / 3 * 3
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten())


class Forwarding(OrderedTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, inputs, *args, **kwargs)


class NotForwarding(OrderedTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        return super().compute_loss(model, inputs, return_outputs)


class KeywordStep(OrderedTrainer):
    def training_step(self, model, inputs, **kwargs):
        return super().training_step(model, inputs, **kwargs)


class StepThatDivides(OrderedTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = next_token_loss(model, inputs) / self.args.gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


class MindsTheRanks(OrderedTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return next_token_loss(model, inputs, reduction="sum") / num_items_in_batch * self.accelerator.num_processes


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = training.small_llama()

    def forward(self, input_ids, labels=None, **kwargs):
        outputs = self.inner(input_ids=input_ids, labels=labels)
        return outputs if labels is not None else (outputs.logits,)


def summed(model, inputs):
    return next_token_loss(model, inputs, reduction="sum")


def compiled(make):
    def trainer(model, arguments, rows):
        model.compile(backend="eager")
        return make(model, arguments, rows)

    return trainer


def old_sft(model, arguments, rows):
    """trl's trainer, with an override from before the count."""
    from datasets import Dataset
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    class Old(SFTTrainer):
        _get_train_sampler = OrderedTrainer._get_train_sampler

        def compute_loss(self, model, inputs, return_outputs=False):
            return next_token_loss(model, inputs)

    words = Tokenizer(WordLevel({str(index): index for index in range(models.VOCABULARY)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")
    names = ("output_dir", "max_steps", "gradient_accumulation_steps", "per_device_train_batch_size", "optim")
    names += (
        "learning_rate",
        "lr_scheduler_type",
        "max_grad_norm",
        "logging_steps",
        "use_cpu",
        "save_strategy",
        "bf16",
    )
    config = SFTConfig(**{name: getattr(arguments, name) for name in names}, report_to=[])
    data = Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in rows])
    return Old(model, config, train_dataset=data, processing_class=tokenizer)


CASES = {
    "divides by the arguments in a method": Loss(ByArguments),
    "divides by a constant": Loss(ByConstant),
    "divides its logits, not its loss": Loss(WithTemperature),
    "forwards the count": Loss(Forwarding, rows=losses.uneven_rows),
    "does not forward the count": Loss(NotForwarding),
    "step takes only keywords": Loss(KeywordStep, rows=losses.uneven_rows),
    "step divides by hand": Loss(StepThatDivides),
    "multiplies by the ranks itself": Loss(MindsTheRanks, rows=losses.uneven_rows),
    "copies the count": Loss(trainer_with(lambda _, m, x, n: summed(m, x) / torch.tensor(n, dtype=torch.float32))),
    "inverts the count": Loss(trainer_with(lambda _, m, x, n: summed(m, x) * (1.0 / n.clamp(min=1)))),
    "reads the count": Loss(trainer_with(lambda _, m, x, n: summed(m, x) / n.item() * training.ranks())),
    "prints the count": Loss(trainer_with(lambda _, m, x, n: (print(f"{n}", n.device), next_token_loss(m, x))[1])),
    "declares its scale": Loss(
        trainer_with(lambda _, m, x, n: next_token_loss(m, x) * (1 / 3), loss_is_scaled_for_ga=True)
    ),
    "model that drops its keywords": Loss(model=Wrapper),
    "compiled classifier": dataclasses.replace(losses.LOSSES["classification"], trainer=compiled(OrderedTrainer)),
    "compiled causal model": Loss(compiled(OrderedTrainer), rows=losses.uneven_rows),
    "compiled model under a custom mean": Loss(compiled(losses.MeanTrainer)),
    "old override of SFTTrainer": Loss(old_sft),
}


def evaluation_loss(device, folder):
    rows = losses.class_rows(8)
    wanted = losses.class_loss(training.small_bert(), training.stacked(rows)).item()
    arguments = Setup("ddp").arguments(device, folder, per_device_eval_batch_size=2, average_tokens_across_devices=True)
    return OrderedTrainer(training.small_bert(), arguments, None).evaluate(rows)["eval_loss"] / wanted


def run(device, folder):
    faults = {}
    for name in oracle.each(*CASES):
        try:
            faults[name] = losses.measure(CASES[name], device, folder, updates=2).fault
        except Exception:
            faults[name] = traceback.format_exc()
    results = {"faults": faults, "evaluation": evaluation_loss(device, folder)}
    if torch.distributed.get_rank() == 0:
        Path(os.environ["RESULTS"]).write_text(json.dumps(results))


def without_scaling(device, folder):
    losses.measure(losses.OLD_OVERRIDES["old compute_loss"], device, folder)
