"""What `ferrion explain` reports, and the way from machine code back to the kernel's lines."""

import inspect
import re
import shutil
import subprocess

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug
from ferrion._cli import demo_kernels, main


def matrices(inner):
    return [torch.empty(shape, dtype=torch.bfloat16) for shape in [(1024, inner), (inner, 1024)]]


def remarks_under(text, report):
    return re.search(rf"{re.escape(text)}.*\n((?: {{6}}.*\n?)+)", report)[1]


def test_it_says_which_fast_paths_a_line_took_and_why_it_missed_others():
    matmul = ferrion.kernel(demo_kernels.matmul)
    aligned, ragged = (ferrion.explain(matmul, matrices(inner), target="sm_90") for inner in (1024, 1023))
    assert re.search(r"\d+ threads and \d+ bytes of shared memory", aligned)
    assert re.search(r"[1-9]\d* registers", aligned)
    assert re.search("took .*TMA", remarks_under("total = hl.dot", aligned))
    assert re.search("missed .*fetched ahead through registers", remarks_under("total = hl.dot", ragged))


@pytest.mark.parametrize(
    ("function", "shapes", "config", "remarks"),
    [
        ("softmax", [[8, 5000]], {"block_sizes": [1]}, ["took .*rows of 5000 are read once"]),
        ("softmax", [[8, 50000]], {"block_sizes": [1]}, ["missed .*in chunks .*would not fit"]),
        (
            "attention",
            [[2, 512, 64]] * 3,
            {"block_sizes": [64, 64]},
            ["took .*skewed", "took .*stored by TMA"],
        ),
        (
            "attention",
            [[2, 512, 64]] * 3,
            {"block_sizes": [64, 64], "gpu_skew": 0, "gpu_store_buffers": 0},
            ["missed .*gpu_skew=1", "missed .*gpu_store_buffers is 0"],
        ),
    ],
)
def test_it_reports_on_rows_loops_and_stores(function, shapes, config, remarks):
    args = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
    report = ferrion.explain(
        ferrion.kernel(getattr(demo_kernels, function)), args, config=config, target="sm_90"
    )
    assert all(re.search(remark, report) for remark in remarks), report


def test_it_reports_on_the_cpu():
    a, b = torch.empty(64, 192).half()[:, ::3], torch.empty(64, 64).half()
    report = ferrion.explain(ferrion.kernel(demo_kernels.matmul), [a, b], config={"block_sizes": [32] * 3})
    remarks = remarks_under("total = hl.dot", report)
    assert re.search("missed .*`a`.*stride of 3", remarks) and re.search("took .*`b`", remarks)
    assert re.search("missed +the dot", remarks)


def test_it_runs_nothing_and_finds_an_earlier_tuning(device, empty_cache, native):
    x = torch.randn(37, 100, device=device)

    def explained(**options):
        return ferrion.explain(ferrion.kernel(demo_kernels.softmax, autotune_effort="quick"), [x], **options)

    assert "untuned" in explained()
    tuned = explained(tune=True)
    assert "tuned now" in tuned
    report, measured, _ = tuned.partition("\n\nMeasured: ")
    assert measured
    assert explained() == report.replace("tuned now", "tuned earlier")


def test_the_command_shows_the_ir_the_source_and_the_configs(device, tmp_path, capsys):
    file = tmp_path / "kernels.py"
    file.write_text("import ferrion._cli.demo_kernels as d, ferrion\nsoftmax = ferrion.kernel(d.softmax)\n")
    command = ["explain", f"{file}:softmax", "--device", device, "--args"]
    options = ["--config", '{"block_sizes": [2]}', "--show", "ir", "source", "configs"]
    assert main([*command, "float32[37, 100]", *options]) == 0
    report, args = capsys.readouterr().out, [torch.empty(37, 100, device=device)]
    assert _debug.traces(demo_kernels.softmax, args)[0].kernel.whole_text().strip() in report
    assert "// " in report.partition("Source:")[2]
    assert re.search(r'given\):\n  .*"block_sizes":\[2\]', report)
    assert main([*command, "float32[37, 100] 2"]) == 1
    assert "do not suit `softmax`" in capsys.readouterr().err
    assert main([*command, f"float32[{2**40}, {2**40}]"]) == 1
    assert "cannot be made" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs readelf")
def test_line_info_maps_machine_code_to_python_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRION_LINE_INFO", "1")
    (code,) = _debug.code(demo_kernels.attention, [torch.empty(2, 64, 16)] * 3, target="sm_80")
    (tmp_path / "cubin").write_bytes(code.cubin)
    table = subprocess.run(["readelf", "-wL", tmp_path / "cubin"], capture_output=True, text=True).stdout
    lines = set(map(int, re.findall(r"demo_kernels\.py +(\d+)", table)))
    source, first = inspect.getsourcelines(demo_kernels.attention)
    assert lines <= set(range(first, first + len(source)))
    assert lines >= {first + index for index, line in enumerate(source) if "exp2" in line}


def test_keyword_only_parameters_are_given_in_order(device):
    @ferrion.kernel(autotune_effort="none")
    def scale(x, *, factor, shift=1):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = x[t] * factor + shift
        return out

    x = torch.ones(70, device=device)
    bound = scale.bind((x, 2))
    assert [each.size_hint for each in bound.config_spec.block_sizes] == [70]
    assert "scale on" in ferrion.explain(scale, (x, 2, 5), show=["program"])
    bound.set_config({"block_sizes": [16]})
    assert bound(x, 2)[0] == scale(x, factor=2)[0] == bound.run_ref(x, 2)[0] == 3
    assert bound.config["block_sizes"] == [16]
    assert bound.compile_config(scale.autotune((x, 2, 5)))(x, 2, 5)[0] == 7
