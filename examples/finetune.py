"""Fine-tunes a causal language model on a text file, with xops.patch and transformers' Trainer.

    python examples/finetune.py --text book.txt --output_dir tuned
    torchrun --nproc-per-node 2 examples/finetune.py --text book.txt --output_dir tuned --bf16
    python examples/finetune.py --text book.txt --output_dir adapter --lora_rank 16 --load_in_4bit
    python examples/finetune.py settings.yaml

Every option of Trainer and of xops.PatchConfig is both a flag and a YAML key.
"""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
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


def flags_in(path: Path) -> list[str]:
    """A YAML file's settings as flags, each value as it was written."""
    try:
        values, texts = YAML(typ="safe").load(path), YAML(typ="base").load(path)
    except (OSError, YAMLError) as error:
        sys.exit(f"cannot read {path} as YAML: {error}")
    if not isinstance(values, dict):
        sys.exit(f"{path} holds no settings; it needs lines such as `text: book.txt`")
    flags = []
    for name, value in values.items():
        if isinstance(value, list):
            flags += [f"--{name}", *texts[name]] if value else []
        elif value is not None:
            flags.append(
                f"--{name}={json.dumps(value) if isinstance(value, dict) else texts[name]}"
            )
    return flags


def parse(arguments: list[str]) -> Any:
    kinds: Any = (Inputs, Adapters, xops.PatchConfig, TrainingArguments)
    parser = HfArgumentParser(kinds, description=__doc__, conflict_handler="resolve")
    parser.add_argument("--report_to", nargs="+", default="none", help="Such as tensorboard wandb.")
    if len(arguments) == 1 and arguments[0].endswith((".yaml", ".yml")):
        arguments = flags_in(Path(arguments[0]))
    return parser.parse_args_into_dataclasses(arguments)


def checkpoint_to_resume(training: TrainingArguments) -> str | bool:
    """As Trainer takes it. Stops before a run that would overwrite another."""
    folder, given = Path(str(training.output_dir)).resolve(), str(training.resume_from_checkpoint)
    if given.lower() == "true" or Path(given).resolve() == folder:
        return True  # the folder's last checkpoint
    resumes = given.lower() not in ("none", "false")
    is_used = any(folder.glob("*.safetensors")) or any(folder.glob("checkpoint-*"))
    if is_used and not (resumes and Path(given).resolve().parent == folder):
        sys.exit(
            f"{training.output_dir} holds a model already; choose another --output_dir, or go on "
            "with --resume_from_checkpoint true"
        )
    return resumes and given


def main() -> None:
    inputs, adapters, switches, training = parse(sys.argv[1:])
    if adapters.load_in_4bit and not adapters.lora_rank:
        sys.exit("--load_in_4bit needs --lora_rank, since 4-bit weights cannot be trained")
    checkpoint = checkpoint_to_resume(training)
    set_seed(training.seed)  # Trainer does so too, but only after the adapters have been drawn

    tokenizer: Any = AutoTokenizer.from_pretrained(inputs.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    examples = read_examples(inputs, tokenizer)
    model = load_model(inputs.model, adapters, training)
    report = xops.patch(model, switches)
    if training.should_log:
        print(report)

    collator = DataCollatorForSeq2Seq(tokenizer)  # pads the labels too
    trainer = Trainer(model, training, collator, examples, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
