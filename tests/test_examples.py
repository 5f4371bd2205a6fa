"""The examples, each of which checks its own results."""

import os
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")


@pytest.fixture(autouse=True)
def _untuned(monkeypatch):
    monkeypatch.setenv("FERRION_AUTOTUNE_EFFORT", "none")


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.py")), ids=lambda file: file.stem)
def test_example(file):
    runpy.run_path(str(file))["main"](DEVICE)
