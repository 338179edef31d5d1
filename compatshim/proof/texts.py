"""A tiny tokenizer, and sentences of uneven length in its words."""

from __future__ import annotations

from typing import Any

PAD, BOS, EOS = 0, 1, 2
WORDS = [
    "<pad>",
    "<s>",
    "</s>",
    "<unk>",
    "user",
    "assistant",
    "the",
    "a",
    "cat",
    "dog",
    "bird",
    "sees",
    "hears",
    "likes",
    "red",
    "old",
    "small",
    "tree",
    "house",
    "yes",
    "no",
]
SENTENCES = ["the cat sees a bird", "a dog", "the old dog hears the small red bird", "a bird likes the old tree"]


def tokenizer(**settings: Any) -> Any:
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<unk>")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    inputs = {"model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **{**special, **inputs, **settings})


def ids(text: str) -> list[int]:
    return [WORDS.index(word) for word in text.split()]


def rows_seen_by(model: Any) -> list[list[int]]:
    """A list that fills with the rows, without padding, that the model trains on."""
    seen: list[list[int]] = []

    def note(embedding: Any, inputs: Any) -> None:
        if embedding.training:
            seen.extend([token for token in row if token != PAD] for row in inputs[0].tolist())

    model.get_input_embeddings().register_forward_pre_hook(note)
    return seen
