"""trl's diffusion trainers on a tiny Stable Diffusion, checked against the gradients that autograd gives."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import trl
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from compatshim.proof import oracle


def pipeline(folder: Path) -> Any:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    torch.manual_seed(0)
    text = CLIPTextConfig(vocab_size=3, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    sizes = {"sample_size": 8, "block_out_channels": (8,), "norm_num_groups": 2}
    StableDiffusionPipeline(
        vae=AutoencoderKL(**sizes),
        text_encoder=CLIPTextModel(text),
        tokenizer=CLIPTokenizer(folder / "vocab.json", folder / "merges.txt", model_max_length=4),
        unet=UNet2DConditionModel(**sizes, **blocks, layers_per_block=1, cross_attention_dim=8, attention_head_dim=2),
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False, set_alpha_to_one=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return trl.DefaultDDPOStableDiffusionPipeline(str(folder), use_lora=True)


def trainer(kind: str, folder: Path, epochs: int = 1, **settings: Any) -> Any:
    """A DDPO or AlignProp trainer that uses SGD, and adds each of its own gradients to `.gradients`."""

    class Recording(getattr(trl, f"{kind}Trainer")):  # type: ignore[misc]
        def _setup_optimizer(self, parameters: Any) -> torch.optim.Optimizer:
            super()._setup_optimizer(parameters)
            self.adapter = [p for p in self.sd_pipeline.unet.parameters() if p.requires_grad]
            self.gradients = 0
            return torch.optim.SGD(self.adapter, oracle.LEARNING_RATE)

        def calculate_loss(self, *args: Any) -> Any:
            result = super().calculate_loss(*args)
            loss = result[0] if isinstance(result, tuple) else result
            self.gradients += flat(torch.autograd.grad(loss, self.adapter, retain_graph=True))
            return result

    common = {"num_epochs": epochs, "sample_num_steps": 2, "train_batch_size": 2, "mixed_precision": "no"}
    project = {"project_dir": str(folder), "automatic_checkpoint_naming": True}
    if kind == "DDPO":
        common.update(sample_batch_size=2, sample_num_batches_per_epoch=1)
    else:
        common.update(truncated_backprop_rand=False, truncated_backprop_timestep=0)
    config = getattr(trl, f"{kind}Config")(
        **{**common, "train_max_grad_norm": 1e9, "project_kwargs": project, **settings}
    )
    model = pipeline(folder / f"model-{torch.distributed.get_rank()}")
    return Recording(config, lambda images, *_: (images.mean((1, 2, 3)), {}), lambda: ("a", {}), model)


def flat(tensors: Any) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def train_and_check(trainer: Any) -> None:
    start = flat(trainer.adapter)
    trainer.train()
    mean = trainer.accelerator.gather(trainer.gradients[None]).mean(0) / trainer.accelerator.gradient_accumulation_steps
    update = oracle.LEARNING_RATE * mean
    error = float((start - update - flat(trainer.adapter)).norm() / update.norm())
    assert error < 0.01, f"the update differs from the mean of the ranks' gradients by {error:.0%}"
