"""Finds what the libraries have removed since 2023, and writes patches/_removed.json. It reads wheels, and runs none.

Every minor release is compared with the newest stack, so each name gets the last release that had it.
"""

from __future__ import annotations

import ast
import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from tools import releases, stacks

DATA = stacks.ROOT / "patches" / "_removed.json"
NEWEST = "2026"
FIRST = {"transformers": "4.28", "trl": "0.4", "peft": "0.3", "accelerate": "0.18"}
MODULES = """
    transformers transformers.utils transformers.utils.generic transformers.utils.import_utils transformers.file_utils
    transformers.modeling_utils transformers.pytorch_utils transformers.trainer transformers.trainer_utils
    transformers.trainer_pt_utils transformers.training_args transformers.optimization transformers.cache_utils
    transformers.generation transformers.generation.utils transformers.integrations transformers.tokenization_utils_base
    transformers.models.auto.modeling_auto transformers.models.llama.modeling_llama transformers.modeling_rope_utils
    trl trl.trainer trl.trainer.utils trl.import_utils trl.models trl.models.utils
    peft peft.utils peft.utils.other peft.mapping peft.tuners.lora accelerate accelerate.utils
"""
DATACLASSES = {
    "transformers": "TrainingArguments Seq2SeqTrainingArguments",
    "trl": "SFTConfig DPOConfig RewardConfig GRPOConfig KTOConfig ORPOConfig CPOConfig ModelConfig ScriptArguments",
}
CONSTRUCTORS = {
    "transformers": "Trainer Seq2SeqTrainer",
    "trl": "SFTTrainer DPOTrainer RewardTrainer GRPOTrainer KTOTrainer ORPOTrainer CPOTrainer",
    "accelerate": "Accelerator",
}
CLASS_FILES = ("training_args*.py", "trainer*.py", "accelerator.py", "trainer/*.py", "scripts/utils.py", "utils.py")
EXPORTS = re.compile(r"^__all__ = \[(.*?)\]", re.MULTILINE | re.DOTALL)
BY_PREFIX = re.compile(r"_|TF[A-Z_]|Flax|FLAX_|.*_ARCHIVE_(LIST|MAP)$")  # private, or recognised without a list

Surface = set[tuple[str, str, str]]  # part, owner, name


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Those that run in the body's own scope."""
    for node in body:
        yield node
        if isinstance(node, (ast.If, ast.Try)):
            yield from statements([*node.body, *node.orelse])


def names_in(path: Path) -> Iterator[str]:
    """What a module defines, takes from its own library, or offers lazily."""
    tree = ast.parse(path.read_bytes())
    for node in statements(tree.body):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.ImportFrom) and node.level:
            yield from (alias.asname or alias.name for alias in node.names if alias.name != "*")
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (name.id for name in targets if isinstance(name, ast.Name) and not name.id.islower())
    if path.parts[-2:] == ("transformers", "__init__.py"):
        for model_file in path.parent.glob("models/**/*.py"):
            yield from re.findall(r'"(\w+)"', "".join(EXPORTS.findall(model_file.read_text(encoding="utf-8"))))


def fields_of(classes: dict[str, ast.ClassDef], name: str) -> Iterator[str]:
    for node in classes[name].body:
        if isinstance(node, ast.AnnAssign):
            yield ast.unparse(node.target)
    for base in map(ast.unparse, classes[name].bases):
        if base in classes and base != "TrainingArguments":
            yield from fields_of(classes, base)


def keywords_of(cls: ast.ClassDef) -> Iterator[str]:
    for node in cls.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            yield from (argument.arg for argument in [*node.args.args[1:], *node.args.kwonlyargs])
            yield from re.findall(r"deprecate_kwarg\('(\w+)'", " ".join(map(ast.unparse, node.decorator_list)))


@functools.cache
def surface(library: str, version: str) -> Surface:
    site = stacks.overlay(f"{library}=={version}")
    found: Surface = set()
    for module in (name for name in MODULES.split() if name.partition(".")[0] == library):
        stem = site.joinpath(*module.split("."))
        for path in filter(Path.exists, (stem.with_suffix(".py"), stem / "__init__.py")):
            found.update(("names", module, name) for name in names_in(path) if not BY_PREFIX.match(name))
    paths = sorted(path for pattern in CLASS_FILES for path in (site / library).glob(pattern))
    paths += sorted((site / library).glob("experimental/[co]*po/*.py"))  # where ORPO and CPO have moved
    classes = {n.name: n for path in paths for n in ast.parse(path.read_bytes()).body if isinstance(n, ast.ClassDef)}
    for name in classes.keys() & DATACLASSES.get(library, "").split():
        found.update(("fields", name, field) for field in fields_of(classes, name) if not field.startswith("_"))
    for name in classes.keys() & CONSTRUCTORS.get(library, "").split():
        found.update(("keywords", name, keyword) for keyword in keywords_of(classes[name]))
    return found


def removed_from(library: str) -> dict[tuple[str, str, str], str]:
    """The last minor release that had each part of the surface which the newest stack lacks."""
    pins = dict(pin.split("==") for pin in stacks.pins_of(NEWEST))
    newest, surface_of_base = pins[library], surface("transformers", pins["transformers"])
    last = {}
    for version in map(Version, map(str, releases.minors(library, FIRST[library]))):
        if version < Version(newest):
            last.update(dict.fromkeys(surface(library, str(version)), f"{version.major}.{version.minor}"))
    kept = surface(library, newest)
    inherited = {name for _, owner, name in surface_of_base if owner == "TrainingArguments"}
    return {key: at for key, at in last.items() if key not in kept and not (key[0] == "fields" and key[2] in inherited)}


def main() -> None:
    data: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for library in FIRST:
        for (part, owner, name), release in sorted(removed_from(library).items()):
            data[part][owner][release] = f"{data[part][owner].get(release, '')} {name}".strip()
    DATA.write_text(json.dumps(data, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
