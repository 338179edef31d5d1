"""Run by test_no_harm.py: a script for today's libraries, eager and compiled. It writes a digest of each result."""

import hashlib
import json
import os
from pathlib import Path

import torch
import transformers

from compatshim.proof import models, oracle


class OwnHead(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.extra = torch.nn.Linear(300, 300)
        self.post_init()


def digest(model):
    return hashlib.sha256(torch.cat([value.flatten() for value in oracle.weights(model).values()]).numpy()).hexdigest()


def run(device, folder):
    models.llama().bfloat16().save_pretrained(folder / "base")
    digests = {}
    for lora, compiled in [(False, False), (True, False), (False, True), (True, True)]:
        torch.manual_seed(0)
        model = OwnHead.from_pretrained(folder / "base")
        drawn, dtype = torch.rand(1).item(), str(model.dtype)
        model = models.with_lora(model, task_type="CAUSAL_LM") if lora else model
        compiling = {"torch_compile_backend": "eager"} if compiled else {}
        args = transformers.TrainingArguments(folder, max_steps=2, use_cpu=True, report_to=[], **compiling)
        loss = transformers.Trainer(model, args, train_dataset=models.dataset(16)).train().training_loss
        tokens = model.generate(input_ids=models.tokens(1), max_new_tokens=3, use_cache=True).tolist()
        digests[f"LoRA {lora}, compiled {compiled}"] = [drawn, dtype, loss, digest(model), tokens, args.local_rank]
    whole = torch.compile(models.llama(), backend="eager", fullgraph=True)
    digests["one graph"] = whole(models.tokens(2), use_cache=True).logits.sum().item()
    Path(os.environ["DIGESTS"]).write_text(json.dumps(digests))
