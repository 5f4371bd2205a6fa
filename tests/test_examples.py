"""The examples and the tutorial, each of which checks its own results."""

import os
import re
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


def test_tutorial(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    program = tmp_path / "tutorial.py"
    program.write_text("\n".join([blocks[0], f"device = {DEVICE!r}", *blocks[1:]]))
    assert "causal_attention" in runpy.run_path(str(program))
