"""Runs the examples in this process."""

import runpy

import pytest

from tests.support import ROOT


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def load_example(monkeypatch, script):
    """The script's globals."""
    pytest.importorskip("ruamel.yaml", reason="needs ruamel.yaml")
    monkeypatch.syspath_prepend(ROOT / "examples")
    return runpy.run_path(str(ROOT / script))
