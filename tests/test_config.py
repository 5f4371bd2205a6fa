"""Configs and settings, as users write them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import Config, Settings, _debug, exc
from ferrion.autotuner import PowerOfTwoFragment

HELION_CONFIGS = json.loads((Path(__file__).parents[1] / "benchmarks/helion_h100.json").read_text())


def tile_numbers(first, second):
    for i in hl.tile(first.size(0)):
        first[i] = i.id
    for j, k in hl.tile(second.size()):
        second[j, k] = j.id * 10 + k.id
    return first, second


def zeros(device):
    return torch.zeros(5, dtype=torch.int32, device=device), torch.zeros(
        3, 4, dtype=torch.int32, device=device
    )


def test_block_sizes_go_to_the_loops_in_source_order(engine, device):
    first, second = ferrion.kernel(tile_numbers, config=Config(block_sizes=[4, 1, 2]))(*zeros(device))
    assert first.tolist() == [0, 0, 0, 0, 1]
    assert second.tolist() == [[0, 0, 1, 1], [10, 10, 11, 11], [20, 20, 21, 21]]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"block_sizes": [4, 4]}, "2 block sizes, but the kernel needs 3"),
        ({"block_sizes": [4, 4, 12]}, "power of two"),
        ({"block_sizes": [4, 4, 1 << 29]}, "at most"),
        ({"block_sizes": [4, 4, 4], "num_wraps": 4}, 'Did you mean "num_warps"'),
        ({"block_sizes": [4, 4, 4], "loop_orders": [[1, 1]]}, "each of a loop's dimensions once"),
        ({"block_sizes": [4, 4, object()]}, "cannot be used"),
    ],
)
def test_a_bad_config_is_refused_before_anything_is_written(device, config, message):
    tensors = [each - 1 for each in zeros(device)]
    with pytest.raises(exc.InvalidConfig, match=message) as error:
        ferrion.kernel(tile_numbers, config=config)(*tensors)
    assert all(each.eq(-1).all() for each in tensors)
    assert error.value.location.file == __file__


@pytest.mark.parametrize("name", HELION_CONFIGS)
def test_helions_tuned_configs_are_accepted(name):
    config = HELION_CONFIGS[name] | {"block_sizes": [4, 1, 2]}
    with _debug.engine("interpreter"):
        assert ferrion.kernel(tile_numbers, config=config)(*zeros("cpu"))[0].tolist() == [0, 0, 0, 0, 1]


def test_a_printed_config_gives_the_same_code(engine, device):
    bound = ferrion.kernel(tile_numbers).bind(zeros(device))
    pasted = eval(repr(bound.config_spec.default_config()))
    assert bound.to_code(pasted) == bound.to_code()


def test_host_code_gets_the_configs_values(device):
    def chosen(x):
        size = hl.register_block_size(4, x.size(0))
        factor = hl.register_tunable("factor", PowerOfTwoFragment(2, 8))
        for t in hl.tile(x.size(0), block_size=size):
            x[t] = t.block_size * factor
        return size, factor, x[0].item()

    x = torch.zeros(40, device=device)
    bound = ferrion.kernel(chosen, config=Config(block_sizes=[16], factor=4)).bind([x])
    assert bound(x) == (16, 4, 64)
    assert bound.compile_config({"block_size": 1})(x) == (4, 2, 8)
    assert bound(x) == (16, 4, 64)
    bound.set_config(Config(block_sizes=[8], factor=8))
    assert bound.kernel(x) == (8, 8, 64)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_saved_on_windows_loads(tmp_path, encoding):
    path, config = tmp_path / "config.json", Config(block_sizes=[8, 16], reduction_loops=[None])
    config.save(path)
    path.write_bytes(path.read_text().replace(", ", ",\r\n").encode(encoding))
    assert Config.load(path) == config


def test_a_saved_config_has_a_version(tmp_path):
    config, path = Config(block_sizes=[8], splits=3), tmp_path / "config.json"
    config.save(path)
    assert Config.load(path) == Config.from_json(path.read_text()) == config
    path.write_text(path.read_text().replace('"ferrion_config": 1', '"ferrion_config": 2'))
    with pytest.raises(exc.InvalidConfig, match="version 2"):
        Config.load(path)


def test_a_broken_config_file_names_the_place(tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes(b'{\r\n "block_sizes": [8 16]\r\n}')
    with pytest.raises(exc.InvalidConfig) as error:
        Config.load(path)
    assert error.value.location[:3] == (str(path), 2, 19)


def test_a_keyword_beats_our_variable_which_beats_helions(monkeypatch):
    monkeypatch.delenv("FERRION_AUTOTUNE_EFFORT", raising=False)
    monkeypatch.setenv("HELION_AUTOTUNE_EFFORT", "quick")
    assert Settings().autotune_effort == "quick"
    monkeypatch.setenv("FERRION_AUTOTUNE_EFFORT", "none")
    assert Settings().autotune_effort == "none"
    assert Settings(autotune_effort="full", backend="triton", ignore_warnings=[]).autotune_effort == "full"


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(TypeError, match="Did you mean 'static_shapes'"):
        ferrion.kernel(static_shape=False)
    with pytest.raises(exc.InvalidSetting, match="none, quick, default, full"):
        ferrion.kernel(autotune_effort="hard")
    monkeypatch.setenv("FERRION_AUTOTUNE_BUDGET_SECONDS", "soon")
    with pytest.raises(exc.InvalidSetting, match="FERRION_AUTOTUNE_BUDGET_SECONDS"):
        Settings()


def test_an_unknown_simulator_is_refused(monkeypatch):
    monkeypatch.setenv("FERRION_INTERPRET", "0")
    monkeypatch.setenv("FERRION_SIMULATE", "sm_12")
    with pytest.raises(exc.InvalidConfig, match="sm_80 or sm_90"):
        ferrion.kernel(tile_numbers)(*zeros("cpu"))


def test_printed_code_quotes_the_kernel(native, device, capsys):
    ferrion.kernel(tile_numbers, autotune_effort="none", print_output_code=True)(*zeros(device))
    assert "second[j, k] = j.id * 10 + k.id" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_cuda_is_compiled_without_a_gpu(target):
    for code in _debug.code(tile_numbers, zeros("meta"), target=target):
        assert code.cubin.startswith(b"\x7fELF")
        assert code.registers > 0
        assert code.spilled_bytes == 0


def test_without_compilers_the_cpu_interprets_and_the_gpu_says_what_to_install(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch, ferrion, ferrion.language as hl\n"
        "@ferrion.kernel\n"
        "def increment(x):\n"
        "    for t in hl.tile(x.size(0)):\n"
        "        x[t] += 1\n"
        "    return x.sum().item()\n"
        "print(increment(torch.zeros(3)), increment(torch.zeros(5)))\n"
        "from ferrion import _debug\n"
        "_debug.code(increment, [torch.zeros(3)], target='sm_90')\n"
    )
    missing = {"FERRION_CC": str(tmp_path / "cc"), "FERRION_NVRTC": str(tmp_path / "libnvrtc.so")}
    environment = os.environ | missing | {"FERRION_INTERPRET": "0", "FERRION_SIMULATE": "0"}
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.stdout == "3.0 5.0\n"
    assert result.stderr.count("Install GCC or Clang") == 1
    assert "MissingDependency: NVRTC cannot be loaded" in result.stderr


def test_a_partial_config_is_completed_by_the_model(device):
    kernel, args = ferrion.kernel(tile_numbers, config={"num_warps": 2}), zeros(device)
    kernel(*args)
    config = kernel.bind(args).config
    assert (len(config.block_sizes), config.num_warps) == (3, 2)
