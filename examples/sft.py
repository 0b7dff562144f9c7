"""Fine-tunes a chat model on conversations, with TRL's SFTTrainer and xops.patch.

    python examples/sft.py --chats chats.jsonl --output_dir tuned
    python examples/sft.py --chats chats.jsonl --output_dir adapter --lora_rank 16
    python examples/sft.py settings.yaml

Each line of the file is {"messages": [...]}, or {"prompt": [...], "completion": [...]} to learn the
completions alone. A message is {"role": "user", "content": "..."}.

Every option of SFTConfig and of xops.PatchConfig is both a flag and a YAML key.
"""

import sys

import common
from chats import Chats
from trl import SFTConfig, SFTTrainer

import xops


def main() -> None:
    chats, base, switches, training = common.parse(sys.argv[1:], __doc__, Chats, SFTConfig)
    checkpoint = common.checkpoint_to_resume(training)
    samples = chats.read({"messages"}, {"prompt", "completion"})
    trainer = SFTTrainer(
        base.load(training), args=training, train_dataset=samples, peft_config=base.adapters()
    )
    xops.patch(trainer, switches)
    common.train(trainer, checkpoint)


if __name__ == "__main__":
    main()
