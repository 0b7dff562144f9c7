"""Pickles of format 1 look for LoRA here."""

from xops.functional.layers import LoRA as LoRA
