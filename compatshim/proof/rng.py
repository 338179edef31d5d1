"""CUDA generator states, made and checked without regard to the GPU behind them."""

from __future__ import annotations

import torch


def state(seed: int) -> torch.Tensor:
    """Eight bytes of seed and eight of offset. Making it this way does not start CUDA."""
    return torch.tensor([seed, 0]).view(torch.uint8)


def assert_seed(gpu: int, seed: int) -> None:
    found = int(torch.cuda.get_rng_state(gpu).view(torch.int64)[0])
    assert found == seed, f"GPU {gpu} continues from seed {found}, not from the saved {seed}"
