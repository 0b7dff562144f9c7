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

import peft
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

import xops


@dataclass
class Inputs:
    text: str = field(metadata={"help": "A text file in UTF-8."})
    model: str = field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata={"help": "A name or a folder."}
    )
    sequence_length: int = field(default=512, metadata={"help": "Tokens in each example."})


@dataclass
class Adapters:
    lora_rank: int = field(default=0, metadata={"help": "Train adapters of this rank (LoRA)."})
    lora_alpha: int = field(default=32, metadata={"help": "The adapters' scale, times their rank."})
    lora_dropout: float = field(default=0.0, metadata={"help": "On the adapters' inputs."})
    lora_targets: list[str] = field(
        default_factory=list,
        metadata={"help": "Such as q_proj v_proj; all projections by default."},
    )
    load_in_4bit: bool = field(default=False, metadata={"help": "Quantise the base model (QLoRA)."})


def load_model(name: str, adapters: Adapters, training: TrainingArguments) -> Any:
    # What is trained stays in fp32, since small updates are lost in 16 bits.
    dtype = torch.bfloat16 if adapters.lora_rank and training.bf16 else torch.float32
    options: dict[str, Any] = {}
    if adapters.load_in_4bit:
        options["device_map"] = training.device
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)
    if not adapters.lora_rank:
        return model
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=adapters.lora_rank,
        lora_alpha=adapters.lora_alpha,
        lora_dropout=adapters.lora_dropout,
        target_modules=adapters.lora_targets or "all-linear",
    )
    return peft.get_peft_model(model, config)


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
    kinds: Any = (Inputs, Adapters, xops.PatchConfig, TrainingArguments)
    parser = HfArgumentParser(kinds, description=__doc__)
    if len(sys.argv) == 2 and sys.argv[1].endswith((".yaml", ".yml")):
        inputs, adapters, switches, training = parser.parse_yaml_file(sys.argv[1])
    else:
        inputs, adapters, switches, training = parser.parse_args_into_dataclasses()
    if adapters.load_in_4bit and not adapters.lora_rank:
        sys.exit("--load_in_4bit needs --lora_rank, since 4-bit weights cannot be trained")
    if any(Path(training.output_dir).glob("*.safetensors")):
        sys.exit(f"{training.output_dir} holds a model already; choose another --output_dir")

    tokenizer: Any = AutoTokenizer.from_pretrained(inputs.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    examples = read_examples(inputs, tokenizer)
    model = load_model(inputs.model, adapters, training)
    report = xops.patch(model, switches)
    if training.should_log:
        print(report)

    collator = DataCollatorForSeq2Seq(tokenizer)  # pads the labels too
    trainer = Trainer(model, training, collator, examples, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=training.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
