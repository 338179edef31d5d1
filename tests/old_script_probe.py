"""Run by test_old_scripts.py. First a script that supports both versions, then every removed name and field."""

import contextlib
import dataclasses
import importlib
import inspect
import json
import pickle
import sys

import transformers
import trl
from transformers import HfArgumentParser, Trainer, TrainingArguments

from compatshim import era
from compatshim.patches import _removed
from compatshim.proof import models, texts
from tools import removed_table

seen = {}
try:
    from transformers import AdamW
except ImportError:
    AdamW = None
try:
    import transformers.deepspeed as old_module
except Exception:
    old_module = None
try:
    args = TrainingArguments("out", evaluation_strategy="steps")
except TypeError:
    args = TrainingArguments("out", eval_strategy="no")
with contextlib.suppress(AttributeError):
    AdamW = trl.setup_chat_format
trainer = Trainer(models.llama(), args)
seen["probes that found something"] = [
    name
    for name, found in {
        "import": AdamW,
        "module": old_module,
        "keyword": args.eval_strategy == "steps",
        "hasattr": hasattr(transformers, "AutoModelForVision2Seq"),
        "find_spec": importlib.util.find_spec("transformers.deepspeed"),
        "getattr": getattr(args, "warmup_ratio", None) is not None,
        "member": hasattr(trainer, "tokenizer") or hasattr(texts.tokenizer(), "encode_plus"),
        "config": hasattr(trainer.model.config, "rope_theta"),
        "signature": "warmup_ratio" in inspect.signature(TrainingArguments).parameters,
        "lost signature": "output_dir" not in inspect.signature(TrainingArguments).parameters,
        "field": "warmup_ratio" in args.to_dict(),
    }.items()
    if found
]
everything = {name: getattr(trainer, name) for name in dir(trainer)}
own = dataclasses.make_dataclass("Own", [("logging_dir", str, "logs")])
HfArgumentParser((own, TrainingArguments)).parse_args_into_dataclasses(["--logging_dir", "x", "--output_dir", "out"])
seen["old after probing"] = era.is_old() or args.local_rank != -1
try:
    from transformers import TextDataset  # noqa: F401
except ImportError:
    sys.exit("install transformers")
seen["old after a use"] = era.is_old() and args.local_rank == 0

seen["names"] = {}
for module_name in _removed._data()["names"]:
    module = importlib.import_module(module_name)
    for name, last in _removed.last_releases("names", module_name).items():
        try:
            found = getattr(module, name)
            if type(found).__name__ == "Removed":
                found()
        except Exception as error:
            if last not in str(error):
                seen["names"][f"{module_name}.{name}"] = repr(error)

seen["fields"] = {}
for owner, fields in removed_table.classified()["fields"].items():
    cls = TrainingArguments if owner == "TrainingArguments" else getattr(trl, owner)
    for name, old in fields.items():
        value = {bool: True, int: 7, float: 0.5}.get(
            old.kind, {"xpu_backend": None, "evaluation_strategy": "no"}.get(name, "eager")
        )
        try:
            built = cls(**{name: value})
            seen["fields"][f"{owner}.{name}"] = (
                b"compatshim" not in pickle.dumps(built) and getattr(built, name) == value
            )
        except TypeError as error:
            seen["fields"][f"{owner}.{name}"] = old.instead and _removed.last_releases("fields", owner)[name] in str(
                error
            )
print("\n" + json.dumps(seen))
