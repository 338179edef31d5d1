"""Evaluate, then train, on two processes. On accelerate 1.14 to 1.16 each process silently trains by itself.

torchrun --standalone --nproc_per_node 2 examples/evaluate_then_train.py
"""

import sys
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
model = LlamaForCausalLM(
    LlamaConfig(vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(0, 32, (64, 8))]

with tempfile.TemporaryDirectory() as output:
    arguments = TrainingArguments(
        output, max_steps=4, learning_rate=1e-2, use_cpu=True, save_strategy="no", report_to=[]
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8])
    trainer.evaluate()
    trainer.train()

first, second = trainer.accelerator.gather(model.lm_head.weight.detach()[None])
gap = float((first - second).abs().max())
trainer.accelerator.print(f"\nResult: the two ranks' weights differ by up to {gap:.3f}")
trainer.accelerator.end_training()
sys.exit(gap > 0)
