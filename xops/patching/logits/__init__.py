"""Logits that are computed only when someone needs them whole."""
