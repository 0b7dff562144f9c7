"""What the examples share: their flags, the model, and where a run begins."""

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
    BitsAndBytesConfig,
    HfArgumentParser,
    TrainingArguments,
    set_seed,
)

import xops


@dataclass
class Model:
    model: str = field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata={"help": "A name or a folder."}
    )
    lora_rank: int = field(default=0, metadata={"help": "Train adapters of this rank (LoRA)."})
    lora_alpha: int = field(default=32, metadata={"help": "The adapters' scale, times their rank."})
    lora_dropout: float = field(default=0.0, metadata={"help": "On the adapters' inputs."})
    lora_targets: list[str] = field(
        default_factory=list,
        metadata={"help": "Such as q_proj v_proj; all projections by default."},
    )
    load_in_4bit: bool = field(default=False, metadata={"help": "Quantise the base model (QLoRA)."})

    def __post_init__(self) -> None:
        if self.load_in_4bit and not self.lora_rank:
            sys.exit("--load_in_4bit needs --lora_rank, since 4-bit weights cannot be trained")

    def load(self, training: TrainingArguments) -> Any:
        """The model without its adapters."""
        set_seed(training.seed)  # Trainer does so too, but only after the adapters have been drawn
        # What is trained stays in fp32, since small updates are lost in 16 bits.
        dtype = torch.bfloat16 if self.lora_rank and training.bf16 else torch.float32
        options: dict[str, Any] = {}
        if self.load_in_4bit:
            options["device_map"] = training.device
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        return AutoModelForCausalLM.from_pretrained(self.model, dtype=dtype, **options)

    def adapters(self) -> peft.LoraConfig | None:
        if not self.lora_rank:
            return None
        return peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self.lora_rank,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            target_modules=self.lora_targets or "all-linear",
        )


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


def parse(arguments: list[str], description: str, data: type, training: type) -> Any:
    """Instances of `data`, Model, xops.PatchConfig and `training`, from flags or a YAML file."""
    kinds: Any = (data, Model, xops.PatchConfig, training)
    parser = HfArgumentParser(kinds, description=description, conflict_handler="resolve")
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


def train(trainer: Any, checkpoint: str | bool) -> None:
    """Trains, saves the model and the logged metrics, and prints what xops fused."""
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    trainer.save_state()
    if trainer.args.should_log:
        print(xops.report(trainer))
    trainer.accelerator.end_training()  # a process group that is left open can abort the exit
