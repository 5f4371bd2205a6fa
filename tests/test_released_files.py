"""What users stored with the first release still opens. That release wrote the files in `released/`."""

import json
import runpy
import shutil
from pathlib import Path

import ferrion
import ferrion.ops
import torch
from ferrion._backend import backend_for

RELEASED = Path(__file__).with_name("released")


def test_a_config(device):
    config, stored = ferrion.Config.load(RELEASED / "config.json"), (RELEASED / "config.json").read_text()
    assert {"ferrion_config": 1, **config} == json.loads(stored)
    kernel = ferrion.kernel(runpy.run_path(str(RELEASED / "scaled.py"))["scaled_rows"].fn, config=config)
    x = torch.randn(37, 101, device=device)
    torch.testing.assert_close(kernel(x, 3.0), x * 3)


def test_a_table(tmp_path, device):
    x = torch.randn(37, 100, device=device)
    table = (RELEASED / "scaled.ferrion.json").read_text().replace("CPU avx512", backend_for(x.device).name)
    (tmp_path / "scaled.ferrion.json").write_text(table)
    kernel = runpy.run_path(shutil.copy(RELEASED / "scaled.py", tmp_path))["scaled_rows"]
    torch.testing.assert_close(kernel(x, 3.0), x * 3)
    assert kernel.bind((x, 3.0)).config.block_sizes == [1, 128]


def test_an_operators_choice(device):
    x = torch.ones(5, device=device)
    with ferrion.ops.enable(RELEASED / "kernels"):
        negated = -x
    assert negated.tolist() == [-1] * 5, "the first candidate is `abs`, and the file names the second"
