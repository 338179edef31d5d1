"""transformers 5 ties weights from a mapping in `_tied_weights_keys`, which `post_init` must have read.

Model code for 4.x has a list there or nothing, may never call `post_init`, and may override `tie_weights(self)`. It
crashes, or trains a head that should be tied and was left at random. The head is tied to the input embeddings again.
"""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from compatshim.patch import Editor, Original, Patch, marker

from .._shadow import shadowed
from ._model_code import is_old_config, own_classes, own_method, takes, takes_any_keyword

PATCH = Patch(
    summary="Keep the embeddings of model code for transformers 4 tied.",
    kind="crash",
    when=("transformers>=5.0",),
    module="transformers.modeling_utils",
    symptom=("'list' object has no attribute 'keys'", "all_tied_weights_keys"),
    errors=(
        "transformers/modeling_utils.py >> 'list' object has no attribute 'keys'",
        r"has no attribute 'all_tied_weights_keys'|tie_weights\(\) got an unexpected keyword argument",
    ),
    remedy="Make _tied_weights_keys a mapping from each tied name to its source, and call post_init().",
    upstream=("huggingface/transformers#43951",),
)

took_effect = marker(__name__)


def apply(edit: Editor) -> None:
    def adapt(cls: type) -> None:
        for own in own_classes(cls):
            if "__init__" in vars(own):
                edit.wrap_in(own, "__init__", finish_the_construction)
            method = vars(own).get("tie_weights")
            if inspect.isfunction(method) and not takes(method, "missing_keys") and not takes_any_keyword(method):
                edit.wrap_in(own, "tie_weights", tie_in_both_ways)

    edit.before_construction("PreTrainedModel", adapt)
    edit.wrap("PreTrainedModel.get_expanded_tied_weights_keys", map_the_old_list)
    edit.wrap("PreTrainedModel.init_weights", run_post_init_first)


def map_the_old_list(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    listed = model._tied_weights_keys
    unlisted = listed is None and own_method(type(model), "get_output_embeddings") and is_old_config(type(model.config))
    if isinstance(listed, (list, tuple, set)) or unlisted:
        took_effect()
        model._tied_weights_keys = ties_of(model)
    return original(model, *args, **kwargs)


def ties_of(model: Any) -> dict[str, str]:
    """The head's tie, and those that the constructor has made."""
    names = list(model.named_parameters(remove_duplicate=False))
    first = {id(parameter): name for name, parameter in reversed(names)}
    ties = {name: first[id(parameter)] for name, parameter in names if first[id(parameter)] != name}
    head = getattr(model.get_output_embeddings(), "weight", None)
    if head is not None:
        words = model.get_input_embeddings().weight
        if head is not words and {id(head), id(words)} <= first.keys() and head.shape[1:] == words.shape[1:]:
            ties[first[id(head)]] = first[id(words)]
    return ties


def run_post_init_first(original: Original, model: Any) -> None:
    """Before 4.13, a constructor ended with init_weights()."""
    if "all_tied_weights_keys" in vars(model):
        original(model)
    else:
        took_effect()
        model.post_init()


def finish_the_construction(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> None:
    outermost = "_under_construction" not in vars(model)
    with shadowed(model, "_under_construction", True):
        original(model, *args, **kwargs)
    if outermost and "all_tied_weights_keys" not in vars(model) and "_modules" in vars(model):
        took_effect()
        # Such a model was neither initialised nor tied, until from_pretrained did it.
        with shadowed(model, "init_weights", lambda: None):
            library_class(model).post_init(model)


def tie_in_both_ways(original: Original, model: Any, missing_keys: Any = None, **kwargs: Any) -> None:
    if missing_keys is not None or kwargs:
        took_effect()
    if missing_keys is not None:
        library_class(model).tie_weights(model, missing_keys=missing_keys, **kwargs)
    original(model)
    if missing_keys is not None:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        loaded = {id(parameter) for name, parameter in parameters.items() if name not in missing_keys}
        missing_keys -= {name for name, parameter in parameters.items() if id(parameter) in loaded}
        model._tied_weights_keys = ties_of(model)  # so that it can be saved


def library_class(model: Any) -> Any:
    return next(cls for cls in type(model).__mro__ if cls.__module__ == PATCH.module)


def reproduce(device: str, folder: Path) -> None:
    import torch

    from compatshim.proof import old_models, oracle

    class Unlisted(old_models.TupleCacheModel):
        _tied_weights_keys = None  # type: ignore[assignment]

        def post_init(self) -> None:
            pass

    class TiesByHand(old_models.TupleCacheModel):
        def tie_weights(self) -> None:
            self._tie_or_clone_weights(self.head, self.words)

    saved = old_models.with_tuple_cache()
    saved.save_pretrained(folder)
    classes: list[Any] = [type(saved), TiesByHand, *[Unlisted] * PATCH.in_range]  # 4.57 doesn't save the last
    for cls in oracle.each(*classes):
        loaded, report = cls.from_pretrained(folder, output_loading_info=True)
        assert loaded.head.weight is loaded.words.weight and torch.equal(loaded.head.weight, saved.words.weight)
        assert not report["missing_keys"]
        loaded.to(device).resize_token_embeddings(40)
        loaded.save_pretrained(folder / "again")
        assert loaded.head.weight is loaded.words.weight and len(loaded.head.weight) == 40
    untied = old_models.with_tuple_cache(tie_word_embeddings=False)
    assert untied.head.weight is not untied.words.weight
