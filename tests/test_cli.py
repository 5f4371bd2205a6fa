"""The `ferrion` command, and the tables that `ferrion tune` writes."""

import runpy

import ferrion
import pytest
import torch
from ferrion import exc
from ferrion._backend import backend_for
from ferrion._cli import main
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("native")

KERNELS = """
import torch, ferrion, ferrion.language as hl

@ferrion.aot_kernel(batched=[[0, None], None], autotune_config_overrides={"num_warps": 2})
def scale(x, factor):
    out = torch.empty_like(x)
    for rows, columns in hl.tile(x.size(), block_size=[None, 16]):
        out[rows, columns] = x[rows, columns] * factor
    return out
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "kernels.py"
    path.write_text(KERNELS)
    return path


def write_table(source, device, config='{"block_sizes": [2]}', version=1, encoding="utf-8"):
    name = backend_for(torch.empty(0, device=device).device).name
    call = f'"kernel": "scale", "device": "{name}", "arguments": ["float32[8, 16]", "float"]'
    row = f'{{{call},\r\n"config": {config}}}'
    text = f'{{"ferrion_table": {version}, "rows": [\r\n{row}\r\n]}}'
    source.with_suffix(".ferrion.json").write_bytes(text.encode(encoding))


def block_size_used(source, device, shape):
    kernel, x = runpy.run_path(str(source))["scale"], torch.randn(shape, device=device)
    assert_close(kernel(x, 3.0), x * 3)
    return kernel.bind([x, 3.0]).config.block_sizes[0]


def test_tune_writes_a_table_that_the_kernel_uses(source, device, capsys):
    arguments = ["--args", "float32[4, 16] 2.0", "--args", "float32[4,16], 0.5", "--effort", "quick"]
    assert main(["tune", f"{source}:scale", "--device", device, *arguments]) == 0
    tuned = eval(capsys.readouterr().err.splitlines()[-1].partition("config=")[2], {"ferrion": ferrion})
    assert source.with_suffix(".ferrion.json").read_text().count("float32[4, 16]") == 1
    assert block_size_used(source, device, (4, 16)) == tuned.block_sizes[0]
    assert "tuned" not in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_serves_its_shapes_and_the_model_the_rest(source, device, encoding, capsys):
    write_table(source, device, '{"block_sizes": [512]}', encoding=encoding)
    assert block_size_used(source, device, (8, 16)) == 512
    assert block_size_used(source, device, (20, 16)) == 512, "the first dimension is batched"
    assert block_size_used(source, device, (8, 17)) < 512
    assert "tuned" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": '{"block_sizes": [2,]}'}, r"kernels.ferrion.json\", line 3"),
        ({"config": '{"block_sizes": [3]}'}, "row 1 of .*kernels.ferrion.json: block_sizes"),
        ({"config": "[]"}, 'row 1 of .* needs "config"'),
        ({"version": 2}, "has the format 2"),
    ],
)
def test_a_broken_table_names_the_place(source, device, change, message):
    write_table(source, device, **change)
    with pytest.raises(exc.InvalidConfig, match=message):
        block_size_used(source, device, (8, 16))


def test_a_table_for_an_older_kernel_falls_back_on_the_model(source, device):
    write_table(source, device, '{"block_sizes": [512, 512]}')
    with pytest.warns(exc.SlowFallback, match="ferrion tune"):
        assert block_size_used(source, device, (8, 16)) < 512


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("{}:scael", [], "It has: scale"),
        ("{}x", [], "there is no file"),
        ("{}", [], "--args"),
        ("{}", ["--args", "float33[4] 1.0"], "'float33[4]' is not an argument"),
        ("{}", ["--args", "float32[4, 4]"], "factor"),
        ("{}", ["--device", "tpu"], "no device 'tpu'"),
    ],
)
def test_tune_explains_a_mistake(source, capsys, target, options, message):
    assert main(["tune", target.format(source), *options]) == 1
    assert message in capsys.readouterr().err
    assert not source.with_suffix(".ferrion.json").exists()


def test_doctor_then_cache(empty_cache, capsys):
    assert main(["doctor"]) == 0
    assert "ok       cpu: a test kernel runs" in capsys.readouterr().out
    (empty_cache / "notes.txt").write_text("not Ferrion's")
    assert main(["cache", "--all"]) == 0
    assert "for the CPU" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert [path.name for path in empty_cache.rglob("*") if path.is_file()] == ["notes.txt"]


def test_the_demo_agrees_with_pytorch(device, capsys):
    assert main(["demo", "--effort", "none", "--device", device]) == 0
    assert "All results agree with PyTorch" in capsys.readouterr().out
