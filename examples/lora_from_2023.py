"""A LoRA fine-tune of distilgpt2, as it was written in 2023. It downloads the model, which is 350 MB.

compatshim run -- python examples/lora_from_2023.py
"""

import sys
import tempfile

import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_int8_training
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

BASE = "distilbert/distilgpt2"
CAPITALS = {"Norway": "Oslo", "Peru": "Lima", "Kenya": "Nairobi", "Nepal": "Kathmandu"}

tokenizer = AutoTokenizer.from_pretrained(BASE, use_auth_token=False)
tokenizer.pad_token = tokenizer.eos_token
rows = [tokenizer.encode_plus(f"Q: capital of {land}? A: {city}, of course.") for land, city in CAPITALS.items()]
collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)


def loss_of(network: torch.nn.Module) -> float:
    with torch.no_grad():
        return float(network.cpu().eval()(**collate(rows)).loss)


model = AutoModelForCausalLM.from_pretrained(BASE, load_in_8bit=False)
model = prepare_model_for_int8_training(model, use_gradient_checkpointing=False)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True))
before = loss_of(model)

with tempfile.TemporaryDirectory() as output:
    args = TrainingArguments(
        output_dir=output,
        overwrite_output_dir=True,
        evaluation_strategy="no",
        save_strategy="no",
        max_steps=20,
        learning_rate=1e-2,
        warmup_ratio=0.1,
        group_by_length=True,
        report_to="none",
    )
    Trainer(model=model, args=args, train_dataset=rows, data_collator=collate, tokenizer=tokenizer).train()
    if args.local_rank == 0:
        model.save_pretrained(output)
    saved = loss_of(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(BASE), output))

print(f"Result: the loss is {before:.2f} at the start, and {saved:.2f} with the saved adapter")
sys.exit(not saved < before / 2 or abs(saved - loss_of(model)) > 1e-4)
