"""Reads conversations, in one of the formats that TRL takes."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets


@dataclass
class Chats:
    chats: str = field(metadata={"help": "A JSON Lines file in UTF-8."})

    def read(self, *formats: set[str]) -> Any:
        """Every sample must have the keys of one of these formats, and all the same one."""
        try:
            lines = Path(self.chats).read_text(encoding="utf-8-sig").split("\n")
        except (OSError, UnicodeDecodeError) as error:
            sys.exit(f"cannot read {self.chats} as UTF-8 text: {error}")
        samples = []
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                sample = json.loads(line)
                keys = {key for key, value in sample.items() if value}
            except (ValueError, AttributeError):
                sys.exit(f"line {number} of {self.chats} is not a whole JSON object")
            if not any(needed <= keys for needed in formats):
                expected = ", or ".join(" and ".join(sorted(needed)) for needed in formats)
                sys.exit(f"line {number} of {self.chats} has {sorted(keys)}, expected {expected}")
            formats = tuple(needed for needed in formats if needed <= keys)
            samples.append(sample)
        if not samples:
            sys.exit(f"{self.chats} holds no samples")
        # `from_list` would drop the keys that the first sample lacks, such as "tools".
        names = dict.fromkeys(name for sample in samples for name in sample)
        columns = {name: [sample.get(name) for sample in samples] for name in names}
        return datasets.Dataset.from_dict(columns, on_mixed_types="use_json")
