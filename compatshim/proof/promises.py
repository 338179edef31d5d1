"""The scenarios of `compatshim check`, and the process that runs them, with compatshim and without."""

from __future__ import annotations

import dataclasses
import gc
import importlib
import json
import multiprocessing
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compatshim import settings, versions
from compatshim.proof import child
from compatshim.proof.launch import Job
from compatshim.proof.measurement import Measurement

ORDER = "COMPATSHIM_CHECK"  # what to run and where the results go, as JSON
GROUPS = {"1 process": 0, "DDP": 2, "ZeRO": 2}  # with the number of ranks
TRAINER = ("transformers", "accelerate")
FLOAT32_SUMS = {"grad_accum_dtype": "fp32"}
ZERO = ("deepspeed", "accelerate>=0.29")  # an earlier accelerate starts DeepSpeed only on CUDA
HAS_FLOAT16 = ("torch>=2.4", "deepspeed>=0.15")


@dataclass(frozen=True)
class Scenario:
    promise: str
    title: str
    mode: str  # single, ddp, or zero0 to zero3
    function: str  # "module.function" in compatshim.proof; for a loss, the title names it
    needs: tuple[str, ...] = TRAINER
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def group(self) -> str:
        return {"single": "1 process", "ddp": "DDP"}.get(self.mode, "ZeRO")

    @property
    def name(self) -> str:
        where = f"ZeRO-{self.mode[-1]}" if self.group == "ZeRO" else self.group
        return f"{self.promise}: {self.title}, {where}"

    @property
    def refusal(self) -> versions.Refusal | None:
        return versions.refusal(("torch", *self.needs, *(ZERO if self.group == "ZeRO" else ())))

    def measure(self, device: str, folder: Path) -> Measurement:
        module_name, function = self.function.split(".")
        module = importlib.import_module(f"compatshim.proof.{module_name}")
        options = {**self.options, **({"mode": self.mode} if self.group == "ZeRO" else {})}
        if module_name == "losses":
            options["loss"] = {**module.LOSSES, **module.OLD_OVERRIDES}[self.title]
        if "model" in options:
            options["model"] = getattr(module, options["model"])
        measure: Callable[..., Measurement] = getattr(module, function)
        return measure(device=device, folder=folder, **options)


def _each(promise: str, title: str, modes: str, function: str, *needs: str, **options: Any) -> list[Scenario]:
    return [Scenario(promise, title, mode, function, (*TRAINER, *needs), options) for mode in modes.split()]


SCENARIOS = [
    *_each("update", "causal loss", "single zero1 zero2 zero3", "losses.measure"),
    *_each("update", "uneven labels", "ddp", "losses.measure", "transformers>=4.46.2"),
    *_each("update", "classification", "single ddp zero2", "losses.measure"),
    *_each("update", "label smoothing", "single", "losses.measure"),
    *_each("update", "custom mean", "single", "losses.measure"),
    *_each("update", "custom sum over count", "ddp", "losses.measure"),
    *_each("update", "old compute_loss", "ddp", "losses.measure"),
    *_each("update", "old custom step", "single", "losses.measure"),
    *_each("update", "uneven epochs", "single zero2", "loops.uneven_epochs"),
    *_each("update", "checkpointed LoRA", "single ddp zero2 zero3", "loops.checkpointed_lora", "peft"),
    *_each("update", "Accelerate loop", "ddp zero1 zero2", "loops.accelerate_loop"),
    *_each("update", "DeepSpeed loop", "zero1 zero2 zero3", "loops.deepspeed_loop"),
    *_each("update", "offloaded DeepSpeed loop", "zero2", "loops.offloaded_loop"),
    *_each("update", "bfloat16 DeepSpeed loop", "zero0", "loops.half_precision_loop"),
    *_each("update", "bfloat16 DeepSpeed loop", "zero1", "loops.half_precision_loop", data_types=FLOAT32_SUMS),
    *_each("update", "float16 DeepSpeed loop", "zero0", "loops.half_precision_loop", *HAS_FLOAT16, half="fp16"),
    *_each("resume", "Trainer", "single ddp zero2", "resumes.trainer_resume"),
    *_each("resume", "uneven epochs", "single", "resumes.uneven_resume"),
    *_each(
        "resume",
        "experts",
        "single",
        "resumes.trainer_resume",
        "transformers>=4.36",
        model="loaded_mixtral",
        stops=[1],
        max_steps=2,
    ),
    *_each("resume", "Accelerate loop", "single", "resumes.accelerate_resume"),
    *_each("resume", "DeepSpeed loop", "zero1 zero3", "resumes.deepspeed_resume"),
]


def chosen(patterns: list[str]) -> list[Scenario]:
    return [scenario for scenario in SCENARIOS if settings.matches(scenario.name, patterns)]


def run_groups(device: str, folder: Path) -> None:
    """Each group of each side gets processes of its own, forked after the imports, which take most of the time."""
    order = json.loads(os.environ[ORDER])
    scenarios = [scenario for scenario in chosen(order["patterns"]) if scenario.refusal is None]
    groups = [group for group in GROUPS if any(scenario.group == group for scenario in scenarios)]
    if device == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
        _import_libraries(scenarios)
    Path(order["results"], "imported").touch()
    for group in groups:
        if group == "ZeRO" and device == "cpu":
            importlib.import_module("compatshim.proof.harness.deepspeed").install()
        gc.freeze()
        for side in order["sides"]:
            context: Any = multiprocessing.get_context("fork" if device == "cpu" else "spawn")
            process = context.Process(target=_run_group, args=(device, folder, group, side))
            process.start()
            process.join()


def _import_libraries(scenarios: list[Scenario]) -> None:
    if versions.holds("deepspeed"):  # transformers and accelerate import it wherever it is installed
        importlib.import_module("compatshim.proof.harness.deepspeed")._import_deepspeed()
    if any("peft" in scenario.needs for scenario in scenarios):
        importlib.import_module("peft")
    for module in ("llama", "bert"):
        importlib.import_module(f"transformers.models.{module}.modeling_{module}")
    for module in {scenario.function.split(".")[0] for scenario in scenarios}:
        importlib.import_module(f"compatshim.proof.{module}")


def _run_group(device: str, folder: Path, group: str, side: str) -> None:
    import compatshim

    own = folder / f"{side}-{list(GROUPS).index(group)}"
    own.mkdir()
    os.chdir(own)
    os.environ.update(COMPATSHIM="on" if side == "with" else "off", COMPATSHIM_CHECK_TURN=json.dumps([group, side]))
    compatshim.activate()
    child.main(Job(f"{__name__}:measure_group", device, GROUPS[group]))


def measure_group(device: str, folder: Path) -> None:
    order, (group, side) = json.loads(os.environ[ORDER]), json.loads(os.environ["COMPATSHIM_CHECK_TURN"])
    for scenario in chosen(order["patterns"]):
        if scenario.group == group and scenario.refusal is None:
            print(f"scenario: {scenario.name}, {side} compatshim", flush=True)
            try:
                measured = scenario.measure(device, folder / str(SCENARIOS.index(scenario)))
            except Exception as error:  # a crash is a result too
                traceback.print_exc()
                measured = Measurement(fault=" ".join(f"{type(error).__name__}: {error}".split())[:200])
            row = {"name": scenario.name, "side": side, **dataclasses.asdict(measured)}
            with Path(order["results"], f"{os.getpid()}.jsonl").open("a") as file:
                print(json.dumps(row), file=file)
