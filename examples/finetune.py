"""Fine-tunes a causal language model on a text file, with xops.patch and transformers' Trainer.

    python examples/finetune.py --text book.txt --output_dir tuned
    torchrun --nproc-per-node 2 examples/finetune.py --text book.txt --output_dir tuned --bf16
    python examples/finetune.py --text book.txt --output_dir adapter --lora_rank 16 --load_in_4bit
    python examples/finetune.py settings.yaml

Every option of Trainer and of xops.PatchConfig is both a flag and a YAML key.
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import common
import peft
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import xops


@dataclass
class Inputs:
    text: str = field(metadata={"help": "A text file in UTF-8."})
    sequence_length: int = field(default=512, metadata={"help": "Tokens in each example."})


def read_examples(inputs: Inputs, tokenizer: Any) -> list[dict[str, list[int]]]:
    try:
        text = Path(inputs.text).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {inputs.text} as UTF-8 text: {error}")
    ids, length = tokenizer(text, verbose=False).input_ids, inputs.sequence_length
    if min(len(ids), length) < 2:
        sys.exit(f"nothing to learn from {len(ids)} tokens in sequences of {length}")
    # A piece of one token has nothing to predict.
    pieces = [ids[first : first + length] for first in range(0, len(ids) - 1, length)]
    return [{"input_ids": piece, "labels": piece} for piece in pieces]


def main() -> None:
    inputs, base, switches, training = common.parse(
        sys.argv[1:], __doc__, Inputs, TrainingArguments
    )
    checkpoint = common.checkpoint_to_resume(training)
    tokenizer: Any = AutoTokenizer.from_pretrained(base.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    examples = read_examples(inputs, tokenizer)
    model = base.load(training)
    if adapters := base.adapters():
        model = peft.get_peft_model(model, adapters)

    collator = DataCollatorForSeq2Seq(tokenizer)  # pads the labels too
    trainer = Trainer(model, training, collator, examples, processing_class=tokenizer)
    xops.patch(trainer, switches)
    common.train(trainer, checkpoint)


if __name__ == "__main__":
    main()
