"""What becomes of each field that TrainingArguments has lost."""

from __future__ import annotations

import json
import math
import os
import socket
import time
from pathlib import Path
from typing import Any

from .._fields import Old, kept, no_effect, refused, renamed

WHOLE_RUN = math.nextafter(1.0, 0.0)  # a warmup_steps of 1.0 would be one step
FOR_SPEED = "It changed only the speed."
OLD_BACKEND = refused("auto", "Mixed precision now always uses torch.amp; drop the argument.", "cuda_amp", "cpu_amp")


def warm_up_for_a_share(args: Any, ratio: float) -> None:
    if not 0 <= ratio <= 1:
        raise ValueError(f"warmup_ratio must be between 0 and 1, not {ratio}")
    if vars(args).get("warmup_steps", 0) < 1:
        vars(args)["warmup_steps"] = min(ratio, WHOLE_RUN) or 0


def warmup_share(args: Any) -> float:
    steps = vars(args)["warmup_steps"]
    return float(vars(args).get("warmup_ratio") or (steps if steps < 1 else 0.0))


def logging_folder(args: Any) -> str:
    if vars(args).get("logging_dir") is None:
        run = f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}"
        vars(args)["logging_dir"] = os.environ.get(
            "TENSORBOARD_LOGGING_DIR", os.path.join(args.output_dir, "runs", run)
        )
    return str(os.path.expanduser(vars(args)["logging_dir"]))


def switch(field: str, on: object, off: object = None) -> Old:
    """A flag that is now one value of another field."""

    def translate(args: Any, wanted: bool) -> None:
        if wanted or (off is not None and vars(args).get(field) == on):
            setattr(args, field, on if wanted else off)

    return Old(False, bool, translate, lambda args: bool(getattr(args, field) == on), note=f"{field}={on!r}")


def in_accelerator_config(name: str) -> Old:
    def translate(args: Any, value: bool) -> None:
        if hasattr(args.accelerator_config, name):  # it is built in __post_init__
            setattr(args.accelerator_config, name, value)

    return Old(None, bool, translate, lambda args: getattr(args.accelerator_config, name), note="accelerator_config")


def in_fsdp_config(name: str, default: object, kind: type) -> Old:
    def translate(args: Any, value: Any) -> None:
        if value and args.fsdp:
            config = args.fsdp_config or {}
            if isinstance(config, str):
                config = json.loads(config if config.startswith("{") else Path(config).read_text(encoding="utf-8"))
            by_size = {"auto_wrap_policy": "SIZE_BASED_WRAP"} if kind is int else {}
            args.fsdp_config = {**config, **by_size, name: value if kind is int else value.split(",")}

    return Old(default, kind, translate, note=f"fsdp_config['{name}']")


def name_the_hub_model(args: Any, _: str) -> None:
    owner, name = (vars(args).get(f"push_to_hub_{part}") for part in ("organization", "model_id"))
    name = name or Path(args.output_dir or "trainer_output").name
    args.hub_model_id = args.hub_model_id or (f"{owner}/{name}" if owner else name)


def pass_inputs_to_metrics(args: Any, wanted: bool) -> None:
    if wanted and "inputs" not in args.include_for_metrics:
        args.include_for_metrics = [*args.include_for_metrics, "inputs"]


FIELDS = {
    "adafactor": switch("optim", "adafactor"),
    "dispatch_batches": in_accelerator_config("dispatch_batches"),
    "evaluation_strategy": renamed("eval_strategy"),
    "fp16_backend": OLD_BACKEND,
    "fp16_opt_level": no_effect("O1", "Only the apex backend read it."),
    "fsdp_min_num_params": in_fsdp_config("min_num_params", 0, int),
    "fsdp_transformer_layer_cls_to_wrap": in_fsdp_config("transformer_layer_cls_to_wrap", None, str),
    "group_by_length": switch("train_sampling_strategy", "group_by_length", "random"),
    "half_precision_backend": OLD_BACKEND,
    "include_inputs_for_metrics": Old(False, bool, pass_inputs_to_metrics, note="include_for_metrics"),
    "include_tokens_per_second": switch("include_num_input_tokens_seen", "all"),
    "jit_mode_eval": no_effect(False, FOR_SPEED),
    "logging_dir": Old(None, str, lambda args, value: None, logging_folder, note="TensorBoard's folder"),
    "mp_parameters": no_effect("", "Only SageMaker's launcher read it."),
    "no_cuda": switch("use_cpu", True),
    "overwrite_output_dir": no_effect(False, "Only scripts read it."),
    "past_index": refused(-1, "Pass the model's memory on in an override of compute_loss."),
    "per_gpu_eval_batch_size": renamed("per_device_eval_batch_size", int),
    "per_gpu_train_batch_size": renamed("per_device_train_batch_size", int),
    "push_to_hub_model_id": Old(None, str, name_the_hub_model, note="hub_model_id"),
    "push_to_hub_organization": Old(None, str, name_the_hub_model, note="hub_model_id"),
    "push_to_hub_token": renamed("hub_token"),
    "ray_scope": refused("last", "Set the variable RAY_SCOPE."),
    "save_safetensors": kept(True, bool, "False writes .bin files"),
    "sharded_ddp": refused("", "Use fsdp=True.", False, []),
    "split_batches": in_accelerator_config("split_batches"),
    "torchdynamo": renamed("torch_compile_backend"),
    "tp_size": refused(0, "Load the model with from_pretrained(tp_plan='auto').", 1),
    "tpu_metrics_debug": refused(False, "Use debug='tpu_metrics_debug'."),
    "tpu_num_cores": no_effect(None, "Only the TPU launcher read it.", int),
    "use_ipex": no_effect(False, FOR_SPEED),
    "use_legacy_prediction_loop": no_effect(False, "Both loops gave the same predictions."),
    "use_mps_device": no_effect(False, "MPS is used wherever it is available."),
    "warmup_ratio": Old(0.0, float, warm_up_for_a_share, warmup_share, note="warmup_steps"),
    "xpu_backend": renamed("ddp_backend"),
}
