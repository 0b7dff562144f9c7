"""Made-up samples of chosen lengths for TRL's trainers, and a tokenizer for them."""

import math
import random
from collections.abc import Sequence
from typing import Any

import datasets
import tokenizers
import transformers

_SPECIAL = ("<pad>", "<end>")
_SHORTEST = 6


def word_tokenizer(vocabulary: int) -> Any:
    """Each word is one token."""
    words = [*_SPECIAL, *map(str, range(len(_SPECIAL), vocabulary))]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, words[0])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=words[0], eos_token=words[1]
    )


def lengths(count: int, median: int, sigma: float) -> list[int]:
    """Log-normal, and at most four times the median. They are the same in every run."""
    draw = random.Random(0)
    values = (round(draw.lognormvariate(math.log(median), sigma)) for _ in range(count))
    return [max(_SHORTEST, min(4 * median, value)) for value in values]


def dataset(trainer: str, sizes: Sequence[int], vocabulary: int) -> Any:
    """A third of each sample is its prompt. The trainer adds the token that ends it."""
    draw = random.Random(0)

    def text(count: int) -> str:
        return "".join(f" {draw.randrange(len(_SPECIAL), vocabulary)}" for _ in range(count))

    answers = {"sft": ["completion"], "dpo": ["chosen", "rejected"], "grpo": []}[trainer]
    return datasets.Dataset.from_list(
        [
            {"prompt": text(size // 3)} | {name: text(size - size // 3 - 1) for name in answers}
            for size in sizes
        ]
    )


def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
    """In place of GRPO's generation: an answer that is twice as long as its prompt."""
    tokenizer, draw = trainer.processing_class, random.Random("".join(prompts))
    prompt_ids, words = tokenizer(prompts).input_ids, range(len(_SPECIAL), len(tokenizer))
    answers = [
        [*draw.choices(words, k=2 * len(ids) - 1), tokenizer.eos_token_id] for ids in prompt_ids
    ]
    return {"prompt_ids": prompt_ids, "completion_ids": answers, "logprobs": None}


def reward(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
    return [float(ids[0] % 7) for ids in completion_ids]
