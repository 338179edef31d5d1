"""The engine divides by the accumulation count in a hook on each of the model's outputs, not once on the loss.

A loss that the model returns beside its logits is divided twice, and a term that bypasses the outputs, such as a
penalty on the weights, not at all. 0.18.3 also divides when Trainer has told it not to.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, announcer
from compatshim.versions import holds

PATCH = Patch(
    summary="Divide by the accumulation count once, on the loss, and only when asked.",
    kind="silent",
    when=("deepspeed>=0.18.3,<0.19.6",),
    module="deepspeed.runtime.engine",
    symptom="times a plain loop's",
    remedy="Upgrade to DeepSpeed 0.19.6 or later.",
    upstream=("deepspeedai/DeepSpeed#7724",),
    cost="A loop that was right divides earlier, which can change the last bit of a gradient.",
    needs=("transformers", "accelerate"),
    ranks=2,
    harness="deepspeed",
)

say = announcer(__name__)
hooks_run: dict[int, int] = {}  # by the id of each engine that is in backward


def apply(edit: Editor) -> None:
    ignores_the_option = holds("deepspeed<0.18.4")

    def divide_the_loss(
        original: Original, engine: Any, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Any:
        accumulation = engine.gradient_accumulation_steps()
        if accumulation == 1 or not (scale_wrt_gas or ignores_the_option):
            return original(engine, loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)
        hooks_run[id(engine)] = 0
        try:
            scaled = loss / accumulation if scale_wrt_gas else loss
            return original(engine, scaled, retain_graph=retain_graph, scale_wrt_gas=False)
        finally:
            if hooks_run.pop(id(engine)) != int(scale_wrt_gas):
                say("this release divides the gradient of each output by the accumulation count; now only the loss is.")

    edit.wrap("DeepSpeedEngine.backward", divide_the_loss)
    edit.wrap("DeepSpeedEngine._backward_prologue_per_tensor", leave_the_gradient)


def leave_the_gradient(original: Original, engine: Any, gradient: Any) -> Any:
    if id(engine) not in hooks_run:
        return original(engine, gradient)
    hooks_run[id(engine)] += gradient is not None
    return gradient


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import loops, losses, oracle

    for mode in oracle.each("zero1", "zero2", "zero3"):
        loops.deepspeed_loop(device, folder, mode).require()
    losses.measure(losses.LOSSES["causal loss"], device, folder, "zero2").require()
