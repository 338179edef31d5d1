from __future__ import annotations


def scales_the_loss(optimizer: object) -> bool:
    """The two half-precision wrappers that DeepSpeed uses outside ZeRO."""
    return type(optimizer).__name__ in ("FP16_Optimizer", "FP16_UnfusedOptimizer")
