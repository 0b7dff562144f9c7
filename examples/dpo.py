"""Tunes a chat model to prefer one answer to another, with TRL's DPOTrainer and xops.patch.

    python examples/dpo.py --chats pairs.jsonl --output_dir tuned
    python examples/dpo.py --chats pairs.jsonl --output_dir adapter --lora_rank 16
    python examples/dpo.py settings.yaml

Each line of the file is {"prompt": [...], "chosen": [...], "rejected": [...]}, with lists of
messages. A message is {"role": "user", "content": "..."}.

Every option of DPOConfig and of xops.PatchConfig is both a flag and a YAML key.
"""

import sys

import common
from chats import Chats
from trl import DPOConfig, DPOTrainer

import xops


def main() -> None:
    chats, base, switches, training = common.parse(sys.argv[1:], __doc__, Chats, DPOConfig)
    checkpoint = common.checkpoint_to_resume(training)
    samples = chats.read({"chosen", "rejected"})
    trainer = DPOTrainer(
        base.load(training), args=training, train_dataset=samples, peft_config=base.adapters()
    )
    xops.patch(trainer, switches)
    common.train(trainer, checkpoint)


if __name__ == "__main__":
    main()
