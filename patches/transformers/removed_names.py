"""transformers has renamed, moved or removed many names that scripts, model code and other libraries import.

A name that moved is served from its new home, and the common removed ones are rebuilt. TensorFlow, Flax and retired
models are refused at the import. Any other becomes a placeholder that raises when it is really used.
"""

from __future__ import annotations

import functools
from pathlib import Path

from compatshim import versions
from compatshim.patch import Editor, Patch

from .._names import OldModule, OldNames, installed, moved, value
from ._norm_layers import all_norm_layers

PATCH = Patch(
    summary="Import the names and modules that transformers has moved or removed.",
    kind="crash",
    when=("transformers>=4.39",),
    module="transformers",
    symptom="cannot import name",
    errors=(
        "cannot import name '({names:transformers.*}|deepspeed)' from 'transformers",
        r"module '?transformers[\w.]*'? has no attribute '?{names:transformers.*}\b|No module named "
        "'transformers.deepspeed'",
    ),
    remedy="Import each name from its present home, or use its replacement.",
    upstream=("huggingface/transformers#44351", "huggingface/trl#1409"),
    also=(
        "transformers.cache_utils",
        "transformers.file_utils",
        "transformers.generation.utils",
        "transformers.modeling_rope_utils",
        "transformers.modeling_utils",
        "transformers.models.auto.modeling_auto",
        "transformers.models.llama.modeling_llama",
        "transformers.optimization",
        "transformers.pytorch_utils",
        "transformers.tokenization_utils_base",
        "transformers.trainer",
        "transformers.trainer_pt_utils",
        "transformers.trainer_utils",
        "transformers.training_args",
        "transformers.utils",
        "transformers.utils.generic",
        "transformers.utils.import_utils",
    ),
    needs=("accelerate",),
)

ALWAYS, NEVER = value(lambda *args, **kwargs: True), value(lambda *args, **kwargs: False)
REBUILT = (
    "AdamW AutoModelWithLMHead LineByLineTextDataset OffloadedCache ShardedDDPOption TextDataset top_k_top_p_filtering"
)
PACKAGES = "apex auto_gptq decord eetq fairscale ftfy jieba jmespath quanto safetensors sigopt"
HOMES = """
    utils utils.generic utils.import_utils utils.hub utils.versions utils.deprecation utils.output_capturing
    training_args pytorch_utils trainer_utils trainer_pt_utils integrations.deepspeed activations initialization
    backbone_utils
    modeling_outputs modeling_attn_mask_utils modeling_flash_attention_utils data.data_collator generation
"""
RESTORED = {
    **{name: moved(f".transformers._old_helpers.{name}") for name in REBUILT.split()},
    **{f"is_{package}_available": installed(package) for package in PACKAGES.split()},
    **{f"is_torch_greater_or_equal_than_2_{n}": lambda n=n: versions.holds(f"torch>=2.{n}") for n in range(9)},
    r"is_torch_greater_or_equal_than_1_\d+": value(True),
    "is_torch_less_than_1_11": value(False),
    "is_(torch_(fx|sdpa|compile|bf16_cpu)|torchdynamo)_available": ALWAYS,
    "is_(tf|flax|tf2onnx|keras_nlp|tensorflow_.*|ipex|ccl)_available|is_(tf|jax).*_tensor": NEVER,
    "is_auto_awq_available": installed("awq"),
    "is_flash_attn_available": moved("transformers.utils.is_flash_attn_2_available"),
    "is_soundfile_availble": moved("transformers.utils.is_soundfile_available"),
    "is_torch_bf16_available": moved("transformers.utils.is_torch_bf16_gpu_available"),
    "is_torch_tpu_available": value(lambda check_device=True: moved("transformers.utils.is_torch_xla_available")()()),
    "is_remote_url": value(lambda path: str(path).startswith(("http://", "https://"))),
    "is_offline_mode": moved("huggingface_hub.is_offline_mode"),
    "get_full_repo_name": moved("huggingface_hub.get_full_repo_name"),
    "try_to_load_from_cache": moved("huggingface_hub.try_to_load_from_cache"),
    "init_empty_weights": moved("accelerate.init_empty_weights"),
    "find_tied_parameters": moved("accelerate.utils.find_tied_parameters"),
    "_expand_mask": moved("transformers.modeling_attn_mask_utils._prepare_4d_attention_mask"),
    "_make_causal_mask": lambda: (
        moved("transformers.modeling_attn_mask_utils.AttentionMaskConverter")()._make_causal_mask
    ),
    "get_parameter_device": moved(".transformers._old_helpers.get_parameter_device"),
    "get_parameter_dtype": moved(".transformers._old_helpers.get_parameter_dtype"),
    "isin_mps_friendly": moved("torch.isin"),
    "cached_property": value(functools.cached_property),
    "send_example_telemetry|move_cache": value(lambda *args, **kwargs: None),
    "ALL_LAYERNORM_LAYERS": all_norm_layers,
    "AutoModelForVision2Seq": moved("transformers.AutoModelForImageTextToText"),
    "MODEL_FOR_VISION_2_SEQ_MAPPING": moved("transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING"),
    "MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES": moved(
        "transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"
    ),
    "EvaluationStrategy": moved("transformers.trainer_utils.IntervalStrategy"),
    "LogitsWarper": moved("transformers.LogitsProcessor"),
    "LossKwargs|KwargsForCausalLM": moved("transformers.utils.TransformersKwargs"),
    "SpecialTokensMixin": moved("transformers.PreTrainedTokenizerBase"),
    "default_logdir": moved("transformers.integrations.integration_utils.default_logdir"),
    "(PYTORCH_)?TRANSFORMERS_CACHE|PYTORCH_PRETRAINED_BERT_CACHE|default_cache_path": moved(
        "huggingface_hub.constants.HF_HUB_CACHE"
    ),
    "LLAMA_(INPUTS|START)_DOCSTRING": value(""),
    **{
        f"({searches}){old}Output": moved(f"transformers.generation.utils.Generate{new}Output")
        for searches, kinds in {
            "GreedySearch|Sample|ContrastiveSearch": ("NonBeam", "DecoderOnly", "EncoderDecoder"),
            "BeamSearch|BeamSample": ("Beam", "BeamDecoderOnly", "BeamEncoderDecoder"),
        }.items()
        for old, new in zip(("", "DecoderOnly", "EncoderDecoder"), kinds)
    },
}
NAMES = OldNames(
    "transformers",
    recent="5.0",
    restored=RESTORED,
    homes=(*(f"transformers.{home}" for home in HOMES.split()), "transformers"),
    modules={
        r"transformers\.deepspeed": OldModule("4.45", ("transformers.integrations.deepspeed",)),
        r"transformers\.generation_utils": OldModule("4.39", ("transformers.generation.utils",)),
        r"transformers\.models\.\w+\.tokenization_\w+_fast": OldModule("4.57", ("transformers",)),
        r"transformers\.generation\.beam_(search|constraints)": OldModule("4.57"),
        r"transformers\.(onnx(\.\w+)?|utils\.(fx|model_parallel_utils))": OldModule("4.57"),
        r"transformers\.(modeling_(tf|flax)_\w+|(optimization|training_args)_tf|keras_callbacks)": OldModule("4.57"),
    },
    replacements={
        "TF.*|Flax.*|FLAX.*|.*(tf|flax|[kK]eras).*|create_optimizer|WarmUp|AdamWeightDecay": "Use the PyTorch classes.",
        "(Hybrid|HybridChunked|SlidingWindow|OffloadedStatic|OffloadedHybrid)Cache": "Use StaticCache(config=...).",
        ".*QuantizedCache": "Use QuantizedCache(backend=...).",
        ".*Cache": "Use DynamicCache(config=...).",
        ".*(Constraint|Scorer).*": "Use generate(num_beams=...), or generate(custom_generate=...) for constraints.",
        "Llama(FlashAttention2|SdpaAttention)|LLAMA_ATTENTION_CLASSES": "Use LlamaAttention and attn_implementation=.",
        "Llama.*RotaryEmbedding": "Use LlamaRotaryEmbedding(config).",
        ".*(Agent|Tool|Engine).*|.*tool": "Use the smolagents package.",
        ".*Dataset|(glue|xnli|squad)_.*": "Use the datasets package.",
        "(Summarization|Translation|Text2TextGeneration|Conversational|QuestionAnswering)Pipeline": (
            "Use pipeline('text-generation'), or the model's own generate()."
        ),
        "shard_checkpoint": "Use huggingface_hub.split_torch_state_dict_into_shards.",
    },
    unlisted={
        r"TF[A-Z_]\w+|Flax[A-Z]\w+|FLAX_\w+": "4.57",
        r"\w+_ARCHIVE_(LIST|MAP)": "4.40",
        "_expand_mask|_make_causal_mask": "4.37",
        "_prepare_4d_causal_attention_mask(_for_sdpa)?": "4.37",
    },
    refused_at_import=r".*\.(TF[A-Z_]|Flax|\w+_(tf|flax)|keras)|transformers\.(?!.*(\.|Constraint|Scorer|Cache|onnx))",
)


def apply(edit: Editor) -> None:
    NAMES.serve(edit, PATCH.also)


def reproduce(device: str, folder: Path) -> None:
    import torch
    from transformers import AdamW, deepspeed, top_k_top_p_filtering
    from transformers.deepspeed import HfDeepSpeedConfig
    from transformers.modeling_utils import Conv1D
    from transformers.trainer import ALL_LAYERNORM_LAYERS, get_parameter_names

    from compatshim.proof import models

    assert deepspeed.HfDeepSpeedConfig is HfDeepSpeedConfig and not deepspeed.is_deepspeed_zero3_enabled()
    assert Conv1D(3, 2).weight.shape == (2, 3)
    kept = top_k_top_p_filtering(torch.tensor([[0.5, 0.3, 0.15, 0.05]], device=device).log(), top_k=3, top_p=0.7)
    assert kept.isfinite().tolist() == [[True, True, False, False]]
    assert not [name for name in get_parameter_names(models.llama(), ALL_LAYERNORM_LAYERS) if "norm" in name]

    weight = torch.ones(1, device=device, requires_grad=True)
    optimizer = AdamW([weight], lr=0.1, eps=0.5, weight_decay=0.5, correct_bias=False)
    (2 * weight).sum().backward()
    optimizer.step()
    assert abs(weight.item() - (1 - 0.1 * 0.2 / (0.004**0.5 + 0.5)) * 0.95) < 1e-6, "not the old AdamW's update"
