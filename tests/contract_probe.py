"""Run by test_contract.py: activates before or after the real libraries, and prints what it sees as JSON."""

import contextlib
import importlib
import json
import sys

LIBRARIES = ("torch", "transformers", "accelerate", "trl", "peft", "deepspeed", "huggingface_hub")
order, *modules = sys.argv[1:]


def import_libraries():
    for name in modules:
        with contextlib.suppress(ImportError, RuntimeError):  # such as trl's DDPO without diffusers
            importlib.import_module(name)


def wrapped_names():
    """Each function or method of the libraries that is one of compatshim's wrappers, with the depth of wrapping."""
    found = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in LIBRARIES:
            names = dict(getattr(module, "__dict__", {}))
            for name, value in list(names.items()):
                if (
                    type(value) is not type(sys)
                    and issubclass(type(value), type)
                    and vars(value).get("__module__") == module_name
                ):
                    names.update({f"{name}.{key}": member for key, member in vars(value).items()})
            found.update({f"{module_name}.{name}": depth(value) for name, value in names.items() if depth(value)})
            found.update({f"{module_name}.{name}": 1 for name, value in names.items() if is_our_descriptor(value)})
    return found


def is_our_descriptor(value):
    return str(type(value).__module__).startswith("compatshim.patches")


def depth(value):
    if type(value) in (classmethod, staticmethod, property):
        return depth(value.fget if type(value) is property else value.__func__)
    if type(value) is type(depth) and value.__code__.co_filename.endswith("compatshim/wrapping.py"):
        return 1 + depth(getattr(value, "__wrapped__", None))
    return 0


def patches():
    return {patch["id"]: patch for patch in sys.modules["compatshim"].status()["patches"]}


if order == "before":
    importlib.import_module("compatshim")
import_libraries()
seen = {
    "modules": sorted(
        name
        for name in sys.modules
        if name.startswith(("torch", "transformers", "accelerate", "peft", "trl", "deepspeed"))
    )
}
compatshim = importlib.import_module("compatshim")
seen.update(patches=patches(), wrapped=wrapped_names())
compatshim.activate()
seen["wrapped_again"] = wrapped_names()
compatshim.deactivate()
seen["left_over"] = wrapped_names()
if order == "after":
    seen["alone"] = {}
    for patch_id in seen["patches"]:
        compatshim.activate(disable=[other for other in seen["patches"] if other != patch_id])
        seen["alone"][patch_id] = patches()[patch_id]["changes"]
    compatshim.deactivate()
    seen["left_over"].update(wrapped_names())
print("\n" + json.dumps(seen))
