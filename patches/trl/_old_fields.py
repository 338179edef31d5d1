"""What becomes of each field that trl's configs have lost, and of each keyword that its trainers have lost."""

from __future__ import annotations

from typing import Any

from .._fields import Old, kept, no_effect, refused, renamed

FOR_SPEED = "It changed only the speed or the memory."
PADDING = no_effect(None, "Padding is masked out.", int)
MASKED_LABEL = no_effect(-100, "It only marked the labels that are left out.")
NO_SAMPLES = kept(False, bool, "No samples are logged, and you are told.")
ADAPTER_NAME = refused(None, "Load the adapter once, as 'default'. The trainer copies it as the reference.", "default")
REFERENCE_SETTINGS = kept(None, str, "The reference model is loaded with them.")
VLLM = refused(None, "Configure the vLLM server, or use vllm_mode='colocate'.", "auto", True)
LIGER_LOSS = no_effect(None, FOR_SPEED, bool)
BASE_ATTRIBUTE = no_effect("model", "Only the Liger loss read it.")
NO_BCO = "Use trl.experimental's BCOTrainer on trl 0.28."
WITHOUT_A_REFERENCE = {
    "label_pad_token_id": MASKED_LABEL,
    "max_prompt_length": kept(None, int, "A prompt is cut to it if the row is too long."),
    "truncation_mode": kept("keep_end", str, "The end of the prompt that is kept."),
}
MODEL_INIT = refused(None, "Pass the model that it returns. For a search, build a trainer for each trial.")


def add_the_sft_loss(args: Any, weight: float) -> None:
    losses = [args.loss_type] if isinstance(args.loss_type, str) else list(args.loss_type)
    if "sft" not in losses:
        args.loss_type, args.loss_weights = [*losses, "sft"], [*(args.loss_weights or [1.0] * len(losses)), weight]


def given_dtype(args: Any) -> Any:
    """The old default was None, where the new one is "float32"."""
    return vars(args).get("torch_dtype", None if args.dtype == "float32" else args.dtype)


FIELDS = {
    "SFTConfig": {
        "chars_per_token": kept(3.6, float, "It sizes the buffer of the old packing."),
        "dataset_batch_size": no_effect(1000, FOR_SPEED),
        "max_seq_length": renamed("max_length", int),
        "num_of_sequences": kept(1024, int, "It sizes the buffer of the old packing."),
        "use_liger": renamed("use_liger_kernel", bool),
    },
    "DPOConfig": {
        "base_model_attribute_name": BASE_ATTRIBUTE,
        "force_use_ref_model": no_effect(False, "A ref_model that is given is always used."),
        "generate_during_eval": NO_SAMPLES,
        "is_encoder_decoder": refused(None, "DPOTrainer now trains only decoder models.", False, kind=bool),
        "label_pad_token_id": MASKED_LABEL,
        "max_completion_length": kept(None, int, "Answers are cut to it."),
        "max_prompt_length": kept(None, int, "Prompts are cut to it."),
        "max_target_length": no_effect(None, "Only encoder-decoder models read it.", int),
        "model_adapter_name": ADAPTER_NAME,
        "padding_value": PADDING,
        "ref_adapter_name": ADAPTER_NAME,
        "ref_model_init_kwargs": REFERENCE_SETTINGS,
        "reference_free": refused(False, "Use CPOTrainer with cpo_alpha=0, which needs no reference."),
        "rpo_alpha": Old(None, float, add_the_sft_loss, note="loss_type and loss_weights"),
        "tools": refused(None, "Put them in a `tools` column of the dataset."),
        "use_liger_loss": LIGER_LOSS,
        "use_logits_to_keep": no_effect(False, FOR_SPEED),
        "use_num_logits_to_keep": no_effect(False, FOR_SPEED),
    },
    "KTOConfig": {
        "base_model_attribute_name": BASE_ATTRIBUTE,
        "generate_during_eval": NO_SAMPLES,
        "is_encoder_decoder": refused(None, "KTOTrainer now trains only decoder models.", False, kind=bool),
        "label_pad_token_id": MASKED_LABEL,
        "max_completion_length": no_effect(None, "Only encoder-decoder models read it.", int),
        "max_density_ratio": no_effect(10.0, "Only embedding_func needed it."),
        "max_prompt_length": kept(None, int, "A prompt is cut to it if the row is too long."),
        "min_density_ratio": no_effect(0.5, "Only embedding_func needed it."),
        "padding_value": PADDING,
        "prompt_sample_size": no_effect(1024, "Only embedding_func needed it."),
        "ref_model_init_kwargs": REFERENCE_SETTINGS,
        "truncation_mode": kept("keep_end", str, "The end of the prompt that is kept."),
        "use_liger_loss": LIGER_LOSS,
    },
    "GRPOConfig": {
        "max_prompt_length": kept(None, int, "Prompts keep their end."),
        "use_liger_loss": LIGER_LOSS,
        "vllm_device": VLLM,
        "vllm_dtype": VLLM,
        "vllm_enable_prefix_caching": no_effect(True, FOR_SPEED),
        "vllm_guided_decoding_regex": renamed("vllm_structured_outputs_regex"),
        "vllm_max_model_len": renamed("vllm_max_model_length", int),
        "wandb_log_unique_prompts": renamed("log_unique_prompts", bool),
    },
    "ORPOConfig": WITHOUT_A_REFERENCE,
    "CPOConfig": {
        **WITHOUT_A_REFERENCE,
        "max_target_length": renamed("max_completion_length", int),
        "padding_value": PADDING,
    },
    "ModelConfig": {
        "torch_dtype": renamed("dtype")._replace(read=given_dtype),
        "trust_remote_code": no_effect(False, "Only scripts read it.")._replace(dates_the_script=False),
    },
    "ScriptArguments": {
        "config": no_effect(None, "TrlParser reads --config itself."),
        "gradient_checkpointing_use_reentrant": no_effect(False, "Only scripts read it."),
    },
}


def to_the_config(names: str) -> dict[str, Old]:
    return dict.fromkeys(names.split(), TO_THE_CONFIG)


TO_THE_CONFIG = kept(None, str, "The config's field of that name.")
TOKENIZER = renamed("processing_class")
ON_THE_TRAINER = kept(None, str, "It is set on the trainer.")
KEYWORDS = {
    "SFTTrainer": {
        **to_the_config(
            "chars_per_token dataset_batch_size dataset_kwargs dataset_num_proc dataset_text_field eval_packing"
            " max_seq_length model_init_kwargs neftune_noise_alpha num_of_sequences packing"
        ),
        "infinite": no_effect(None, "Trainer repeats the data until max_steps.", bool),
        "model_init": MODEL_INIT,
        "tokenizer": TOKENIZER,
    },
    "DPOTrainer": {
        **to_the_config(
            "beta dataset_num_proc disable_dropout force_use_ref_model generate_during_eval is_encoder_decoder"
            " label_pad_token_id label_smoothing loss_type max_length max_prompt_length max_target_length"
            " model_adapter_name model_init_kwargs padding_value precompute_ref_log_probs ref_adapter_name"
            " ref_model_init_kwargs reference_free truncation_mode"
        ),
        "model_init": MODEL_INIT,
        "optimizer_cls_and_kwargs": ON_THE_TRAINER,
        "preprocess_logits_for_metrics": ON_THE_TRAINER,
        "tokenizer": TOKENIZER,
    },
    "RewardTrainer": {**to_the_config("max_length"), "model_init": MODEL_INIT, "tokenizer": TOKENIZER},
    "KTOTrainer": {
        "embedding_func": refused(None, NO_BCO),
        "embedding_tokenizer": refused(None, NO_BCO),
        "model_adapter_name": ADAPTER_NAME,
        "model_init": MODEL_INIT,
        "preprocess_logits_for_metrics": ON_THE_TRAINER,
        "ref_adapter_name": ADAPTER_NAME,
        "tokenizer": TOKENIZER,
    },
    "ORPOTrainer": {"tokenizer": TOKENIZER},
    "CPOTrainer": {"tokenizer": TOKENIZER},
}
