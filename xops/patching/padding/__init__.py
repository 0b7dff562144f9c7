"""Runs a model's layers on the real tokens of a batch."""
