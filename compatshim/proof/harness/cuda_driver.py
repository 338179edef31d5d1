"""A stand-in for the CUDA driver, under torch's own RNG code and lazy start. It has two GPUs."""

from __future__ import annotations

import torch

GPUS = 2
STATE_BYTES = 16  # a seed and an offset, as in a real CUDA generator


class Generator:
    def __init__(self) -> None:
        self.manual_seed(0)

    def manual_seed(self, seed: int) -> None:
        self._state = torch.tensor([seed, 0]).view(torch.uint8)

    def get_state(self) -> torch.Tensor:
        return self._state.clone()

    def set_state(self, state: torch.Tensor) -> None:
        if state.dtype != torch.uint8 or state.numel() != STATE_BYTES:
            raise RuntimeError("RNG state is wrong size")
        self._state = state.clone()


def start_driver() -> None:
    torch.cuda.default_generators = torch.cuda.default_generators or tuple(Generator() for _ in range(GPUS))


def install() -> None:
    torch._C._cuda_init = start_driver
    torch._C._cuda_getDeviceCount = lambda: 0
    torch.cuda._is_compiled = lambda: False  # the rest of torch must not reach for a GPU
    torch.cuda._cudart = object()
    torch.cuda._queued_calls.clear()  # checks of the hardware
    for module in (torch.cuda, torch.cuda.random):
        module.device_count = lambda: GPUS
        module.current_device = lambda: 0
