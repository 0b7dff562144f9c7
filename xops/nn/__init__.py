"""Modules over the functions."""
