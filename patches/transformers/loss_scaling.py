"""Since 4.46 a loss is either one micro-batch's mean, or a sum divided by the labels of the whole accumulation.

Trainer guesses which from the model's signature. It is wrong for classification heads that take `**kwargs`, for label
smoothing and for most custom losses, and the update is then too large by the accumulation count, times the number of
ranks. Some releases divide twice instead: 4.46 to 4.48 under DeepSpeed, and 5.2 to 5.4 without it. Up to 4.54 a short
last accumulation is divided by the full count.

The patch watches whether the label count is used, and gives each micro-batch its weight exactly once. A loss that
scales by hand, or that declares `loss_is_scaled_for_ga`, keeps its own scale.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from compatshim.patch import Editor, Original, Patch, announcer

from .._shadow import shadowed
from ._loss_code import COUNT
from ._loss_run import Run, Step, running
from ._watched_count import Use, WatchedCount

PATCH = Patch(
    summary="Weigh each micro-batch's loss once, whatever computes it.",
    kind="silent",
    when=("transformers>=4.46", "torch>=2.1"),
    module="transformers.trainer",
    symptom="times a plain loop's",
    remedy="On transformers 5.19 or later, set loss_is_scaled_for_ga on the Trainer.",
    upstream=("huggingface/transformers#47688", "huggingface/transformers#35808"),
    needs=("accelerate",),
    ranks=2,
)

say = announcer(__name__)


def apply(edit: Editor) -> None:
    edit.wrap("Trainer._inner_training_loop", follow_the_run)
    edit.wrap("Trainer.get_batch_samples", note_the_window)
    edit.wrap("Trainer.training_step", follow_the_stock_step)
    edit.wrap("Trainer.compute_loss", keep_a_mean_whole)
    edit.wrap("Trainer.evaluation_loop", follow_the_evaluation)


def run_of(trainer: Any) -> Run | None:
    run = running.get(trainer.accelerator)
    return run if run is not None and run.trainer is trainer else None


def follow_the_run(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    accelerator = trainer.accelerator
    run = running[accelerator] = Run(trainer)
    try:
        with shadowed(trainer, "training_step", around(trainer.training_step, follow_a_step, run)):
            return original(trainer, *args, **kwargs)
    finally:
        running.pop(accelerator, None)


def follow_the_evaluation(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer.accelerator in running:
        return original(trainer, *args, **kwargs)
    running[trainer.accelerator] = Run(trainer)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        running.pop(trainer.accelerator, None)


def around(method: Original, hook: Callable[..., Any], *first: Any) -> Original:
    return functools.wraps(method)(lambda *args, **kwargs: hook(*first, method, *args, **kwargs))


def note_the_window(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    batches, count = original(trainer, *args, **kwargs)
    if run := run_of(trainer):
        run.window = len(batches)
    return batches, count


def follow_a_step(run: Run, training_step: Original, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if run.is_alone and run.trainer.args.gradient_accumulation_steps == 1:  # the loss is the whole update's already
        return training_step(model, inputs, *args, **kwargs)
    count, watch = run.watch(args[0] if args else kwargs.get(COUNT), model)
    if args:
        args = (count, *args[1:])
    elif COUNT in kwargs:
        kwargs[COUNT] = count
    run.step, accelerator = Step(watch, count), run.trainer.accelerator
    try:
        with shadowed(accelerator, "backward", functools.partial(weigh, run, run.step, accelerator.backward)):
            return training_step(model, inputs, *args, **kwargs)
    finally:
        run.step = None


def follow_the_stock_step(original: Original, trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    run = run_of(trainer)
    if run is None or run.step is None:
        return original(trainer, model, inputs, *args, **kwargs)
    step, count = run.step, args[0] if args else kwargs.get(COUNT)
    if count is not None and count is not step.count:
        step.watch.note(Use.UNKNOWN)  # an override has a count of its own

    def keep_the_loss(compute_loss: Original, *args: Any, **kwargs: Any) -> Any:
        if count is not None and len(args) == 2 and not kwargs:
            kwargs[COUNT] = count  # 4.47.0 and 4.48.0 withhold it from the models that use it
        loss = compute_loss(*args, **kwargs)
        if torch.is_tensor(loss):  # DataParallel gives one for each GPU, and 4.46.1 scales it in place
            step.computed = loss.mean() if loss.dim() else loss.clone()
        return loss

    step.in_stock_step, step.corrected = True, None
    try:
        with shadowed(trainer, "compute_loss", around(trainer.compute_loss, keep_the_loss)):
            logged = original(trainer, model, inputs, *args, **kwargs)
    finally:
        step.in_stock_step, step.computed = False, None
    return logged if step.corrected is None else step.corrected


def keep_a_mean_whole(original: Original, trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Trainer multiplies by the number of ranks, which is right only for a loss that was divided by their count."""
    run, count = run_of(trainer), args[1] if len(args) > 1 else kwargs.get(COUNT)
    if run is None:
        return original(trainer, model, inputs, *args, **kwargs)
    step = run.step
    if step is not None and count is not None and count is not step.count and not isinstance(count, WatchedCount):
        step.watch.note(Use.UNKNOWN)
    if run.ranks_counted == 1 or not run.stock_loss_makes_up_for_ranks(count):
        return original(trainer, model, inputs, *args, **kwargs)
    if step is None:
        kwargs[COUNT], watch = run.watch(count, model)
        args = args[:1]
    else:
        watch, step.made_up_for_ranks = step.watch, True
    result = original(trainer, model, inputs, *args, **kwargs)
    if watch.use:
        return result
    say(
        f"Trainer multiplies this loss by the {run.ranks_counted} ranks although it is a mean; that is now undone.",
        topic="ranks",
    )
    if step is not None:
        step.made_up_for_ranks = False
    return (result[0] / run.ranks_counted, *result[1:]) if isinstance(result, tuple) else result / run.ranks_counted


def weigh(run: Run, step: Step, backward: Original, loss: Any, **options: Any) -> Any:
    accelerator = run.trainer.accelerator
    divisor = later_divisor(accelerator, options)
    if run.is_mean(step.watch):
        right = (loss if step.computed is None else step.computed) / run.micro_batches()
        compare_once(run, loss, divisor, right)
    elif run.expects_a_divider or not (step.in_stock_step or step.watch.use is Use.IN_LOSS):
        return backward(loss, **options)
    else:
        right = with_all_ranks(run, step, loss)
        tell_what_is_left(run, step, divisor)
        if right is loss and divisor == 1:
            return backward(loss, **options)
    step.corrected = right.detach()
    if run.trainer.is_deepspeed_enabled:
        return backward(right, **{**options, "scale_wrt_gas": False})
    return backward(right * divisor if divisor > 1 else right, **options)


def later_divisor(accelerator: Any, options: dict[str, Any]) -> int:
    """What accelerate or DeepSpeed would divide the loss by."""
    if (wrapped := getattr(accelerator, "deepspeed_engine_wrapped", None)) is not None:
        return int(wrapped.engine.gradient_accumulation_steps()) if options.get("scale_wrt_gas", True) else 1
    return int(accelerator.gradient_accumulation_steps)


def with_all_ranks(run: Run, step: Step, loss: Any) -> Any:
    if step.watch.use is not Use.IN_LOSS or step.made_up_for_ranks or run.ranks_counted == 1 or run.minds_the_ranks:
        return loss
    say(
        f"this loss is divided by the labels of all {run.ranks_counted} ranks, whose gradients are then averaged too; "
        "it is now multiplied by their number, as Trainer does for its own.",
        topic="all ranks",
    )
    return loss * run.ranks_counted


def compare_once(run: Run, loss: Any, divisor: int, right: Any) -> None:
    """Reading a loss waits for the GPU, so it is done once for each length of accumulation."""
    if run.micro_batches() not in run.compared:
        run.compared.add(run.micro_batches())
        ratio = float(loss.detach().mean() / divisor / right.detach().mean())
        if abs(ratio - 1) > 0.02:
            say(
                f"this loss is one micro-batch's mean, and its gradient and logged value would be {ratio:.3g} times "
                f"the mean over {run.micro_batches()} micro-batches. They are now that mean; a learning rate or a "
                "clipping norm that was tuned without compatshim may need a look.",
                topic="mean",
            )


def tell_what_is_left(run: Run, step: Step, divisor: int) -> None:
    if divisor > 1:
        say(
            f"the loss would be divided by the accumulation of {divisor} a second time; it no longer is.", topic="twice"
        )
    trusted = run.trainer.model_accepts_loss_kwargs or run.loss_function is not None
    if not step.watch.use and run.declared_scaled is None and trusted and run.micro_batches() > 1:
        say(
            f"this loss ignores {COUNT} but seems to handle accumulation itself, so its scale is left alone. If it "
            "is one micro-batch's mean, set loss_is_scaled_for_ga = False on the Trainer; True silences this.",
            advice=True,
        )


def reproduce(device: str, folder: Path) -> None:
    from compatshim.proof import losses

    losses.require_all(losses.LOSSES, device, folder)
