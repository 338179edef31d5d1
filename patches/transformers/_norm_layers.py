"""The norm layers that models once entered in ALL_LAYERNORM_LAYERS, which keeps them out of weight decay."""

from __future__ import annotations

import importlib
import re

LISTED_IN_2023 = r"(T5|LongT5|SwitchTransformers|Pix2Struct|Pop2Piano)LayerNorm|MegaSequenceNorm"
LISTED_LATER = (
    r"(Llama|Idefics|Gemma|RecurrentGemma|Moshi|Granite|GraniteMoe|Chameleon|Olmoe|Olmo2|Zamba)RMSNorm"
    r"|(Olmo|Cohere)LayerNorm|NemotronLayerNorm1P"
)


class ByName(type):
    def __instancecheck__(cls, layer: object) -> bool:
        return cls.__subclasscheck__(type(layer))

    def __subclasscheck__(cls, layer: type) -> bool:
        return any(re.fullmatch(f"{LISTED_IN_2023}|{LISTED_LATER}", base.__name__) for base in layer.__mro__)


class ListedNorm(metaclass=ByName):
    """Stands for all of them, because their modules may be imported later."""


def all_norm_layers() -> list[type]:
    layers: list[type] = importlib.import_module("transformers.pytorch_utils").ALL_LAYERNORM_LAYERS
    if ListedNorm not in layers:
        layers.append(ListedNorm)
    return layers
