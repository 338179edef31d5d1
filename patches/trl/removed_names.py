"""trl has removed its completion-only collator, `setup_chat_format`, `ConstantLengthDataset` and many helpers.

Those are rebuilt. Trainers that moved to `trl.experimental` are served from there, and retired ones are refused.
"""

from __future__ import annotations

from pathlib import Path

from compatshim import versions
from compatshim.patch import Editor, Patch

from .._names import OldModule, OldNames, installed, moved, value

PATCH = Patch(
    summary="Import the names and modules that trl has moved or removed.",
    kind="crash",
    when=("trl>=0.11",),
    module="trl",
    symptom="cannot import name",
    errors=(
        "cannot import name '{names:trl.*}' from 'trl",
        r"module '?trl[\w.]*'? has no attribute '?{names:trl.*}\b|No module named 'trl.(core|commands)'",
    ),
    remedy="Use completion_only_loss, clone_chat_template, packing=True and trl.experimental.",
    upstream=("huggingface/trl#3827",),
    also=("trl.import_utils", "trl.models.utils", "trl.trainer.utils"),
    needs=("transformers", "datasets"),
)

REBUILT = "ConstantLengthDataset DataCollatorForCompletionOnlyLM LengthSampler get_kbit_device_map setup_chat_format"
PACKAGES = """
    bitsandbytes deepspeed diffusers fastapi joblib liger_kernel llm_blender mergekit openai peft pydantic rich sklearn
    torchvision unsloth uvicorn vllm vllm_ascend wandb
"""
MOVED = {"BCO": "bco", "CPO": "cpo", "GKD": "gkd", "NashMD": "nash_md", "ORPO": "orpo", "OnlineDPO": "online_dpo"}
MOVED |= {"PRM": "prm", "XPO": "xpo"}
NAMES = OldNames(
    "trl",
    recent="1.0",
    restored={
        **{name: moved(f".trl._old_helpers.{name}") for name in REBUILT.split()},
        **{f"is_{package}_available": installed(package) for package in PACKAGES.split()},
        **{f"is_{device}_available": moved(f"accelerate.utils.is_{device}_available") for device in ("npu", "xpu")},
        **{
            f"{name}{part}": moved(f"trl.experimental.{module}.{name}{part}")
            for name, module in MOVED.items()
            for part in ("Config", "Trainer")
        },
        "is_liger_available": installed("liger_kernel"),
        "is_llmblender_available": installed("llm_blender"),
        "is_pil_available": installed("PIL"),
        "is_accelerate_greater_20_0|is_torch_greater_2_0": value(lambda: True),
        "is_transformers_greater_than": value(lambda version: versions.holds(f"transformers>{version}")),
        "set_seed": moved("transformers.set_seed"),
        "(DPO|SFT|Dpo|Sft)ScriptArguments": moved("trl.ScriptArguments"),
    },
    homes=("trl", "trl.trainer.utils", "trl.models.utils", "trl.experimental.utils"),
    modules={
        r"trl\.core": OldModule("0.24", ("trl.trainer.utils",)),
        r"trl\.commands(\.cli_utils)?": OldModule("0.12", ("trl.scripts.utils",)),
        r"trl\.trainer\.(cpo|gkd|orpo|online_dpo)_(config|trainer)": OldModule("0.28", (r"trl.experimental.\1.\1_\2",)),
        r"trl\.trainer\.ppo_(config|trainer)": OldModule("0.28"),
    },
    replacements={
        "PPO.*|ppo_.*|.*ValueHead|PreTrainedModelWrapper|.*KLController": "Use GRPOTrainer or RLOOTrainer.",
        "IterativeSFT.*": "Use SFTTrainer.",
        "(BCO|NashMD|PRM|XPO).*": "Use KTOTrainer, DPOTrainer or RewardTrainer.",
        "FDivergence.*": "Give f_divergence_type as a string.",
        "PeftSavingCallback": "Trainer saves adapters by itself.",
        "pack_examples": "Use pack_dataset.",
    },
    refused_at_import=r".*(Trainer|Config|ValueHead|Judge|Pipeline|\.ppo_)",
)


def apply(edit: Editor) -> None:
    NAMES.serve(edit, PATCH.also)


def reproduce(device: str, folder: Path) -> None:
    from trl import DataCollatorForCompletionOnlyLM, is_xpu_available, setup_chat_format
    from trl.trainer import ConstantLengthDataset

    from compatshim.proof import models, texts

    assert is_xpu_available() in (True, False)
    rows = [{"text": sentence} for sentence in texts.SENTENCES[:2]]
    blocks = ConstantLengthDataset(texts.tokenizer(), rows, "text", seq_length=4, shuffle=False)
    assert [row["labels"].tolist() for row in blocks] == [texts.ids("the cat sees a"), texts.ids("bird </s> a dog")]

    model, tokenizer = setup_chat_format(models.llama().to(device), texts.tokenizer())
    assert model.lm_head.out_features == len(tokenizer) == len(texts.WORDS) + 2
    turns = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, ["a", "yes", "cat", "no"])
    ]
    row = tokenizer(tokenizer.apply_chat_template(turns, tokenize=False))
    for question, answers in (("<|im_start|>user", "yes no"), (None, "no")):
        labels = DataCollatorForCompletionOnlyLM("<|im_start|>assistant", question, tokenizer=tokenizer)([row])[
            "labels"
        ]
        assert labels[labels != -100].tolist() == texts.ids(answers)
