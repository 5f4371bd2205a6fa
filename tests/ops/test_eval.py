"""`ferrion ops eval`: scores, files, exit codes, and what it survives."""

import csv
import html.parser
import json
import math
import os
import signal
import subprocess
import sys
import time
import types

import pytest
import torch
from ferrion.ops._judge import opinfo
from ferrion.ops._judge.results import OperatorResult, Record, Scores

NEGATE = """
@ferrion.kernel(static_shapes=False)
def ENTRY(x):
    out = torch.empty_like(x)
    for tile in hl.tile(x.size(0)):
        out[tile] = -x[tile]
    return out
"""
FILES = {
    "full_results.json",
    "failed_tests.json",
    "OVERALL_SUMMARY.md",
    "operator_summary.csv",
    "report.html",
}


@pytest.fixture
def trace(tmp_path):
    calls = "cnt: 1, ((T([301], f32),), {})\ncnt: 1, ((T([77], f32),), {})\n"
    names = ["abs", "cos", "exp", "neg", "relu", "sin"]
    (tmp_path / "trace.txt").write_text("".join(f"Operator: aten.{name}.default\n{calls}" for name in names))
    return tmp_path / "trace.txt"


def summary(directory):
    with (directory / "operator_summary.csv").open(newline="", encoding="utf-8") as file:
        return {row["operator"].split(".")[1]: row for row in csv.DictReader(file)}


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.text += text


def test_a_right_kernel_gets_the_scores_and_the_five_files(ops, kernels, write_kernel, trace):
    write_kernel("neg.default", NEGATE)
    run = ops("eval", "--trace", trace)
    assert run.status == 0 and "[1/1] neg.default: pass" in run.err
    correctness, performance, at_p, coverage, verdict = run.out.splitlines()
    assert correctness.startswith("correctness score") and correctness.endswith(": 1.00")
    assert performance.startswith("performance score") and at_p.startswith("perf@p score")
    assert coverage.startswith("coverage: 1 of the 100")
    assert verdict == "strict verdict: 1 passed, 0 failed, 0 untested"
    assert {each.name for each in kernels.iterdir() if each.is_file()} == FILES
    entries = json.loads((kernels / "full_results.json").read_text())
    assert [each["test_type"] for each in entries] == ["correctness", "performance"] * 2
    assert entries[0]["is_correct"] and entries[0]["max_abs_error"] == 0
    assert entries[1]["speedup"] == entries[1]["reference_time_ms"] / entries[1]["benchmark_time_ms"]
    assert json.loads((kernels / "failed_tests.json").read_text()) == []
    assert summary(kernels)["neg"]["passed_correctness_tests"] == "2"
    page = Page(kernels / "report.html")
    assert {"svg", "rect"} <= page.tags and not page.attributes & {"src", "href"}


def test_the_default_suite_adds_hard_inputs_to_backendbench_groups(ops, kernels, write_kernel, device):
    write_kernel("add.Tensor", "def ENTRY(x, y, alpha=1): return torch.add(x, y, alpha=alpha)")
    run = ops("eval", "--samples", 4, "--seed", 0)
    assert run.status == 1 and run.out.splitlines()[0].endswith(": 1.00")
    assert "add.Tensor: calls PyTorch" in run.out
    entries = json.loads((kernels / "full_results.json").read_text())
    assert {"sample", "large", "strided", "extreme", "fresh"} <= {each["input_kind"] for each in entries}
    groups = [each["group"] for each in entries if each["group"]]
    if torch.__version__.startswith("2.11") and device == "cpu":
        assert sorted(map(groups.count, set(groups))) == [9, 11]


def test_backward_and_in_place_overloads_have_tests(device):
    cases = opinfo.strict_cases(["gelu_backward.default", "relu_.default"], device, torch.float32, 2, 0)
    assert all({"sample", "extreme"} <= {case.kind for case in each} for each in cases.values())


def test_each_kind_of_failure_is_recorded_and_the_run_goes_on(ops, kernels, write_kernel, trace):
    write_kernel("abs.default", "import os\ndef ENTRY(x): os.abort()")
    write_kernel("cos.default", "def ENTRY(x) return x")
    write_kernel("exp.default", "def other(x): return x")
    write_kernel("neg.default", NEGATE)
    write_kernel("relu.default", NEGATE)
    write_kernel("sin.default", "import sys\nsys.exit(0)")
    run = ops("eval", "--trace", trace, "--topn", 1)
    assert run.status == 1 and run.out.splitlines()[0].endswith(": 0.17")
    reasons = {name: row["strict_reason"] for name, row in summary(kernels).items()}
    assert reasons.pop("neg") == ""
    expected = ["SIGABRT", "SyntaxError", "defines no function", "wrong values", "SystemExit"]
    assert all(word in reason for word, reason in zip(expected, reasons.values(), strict=True)), reasons
    assert "T([77]" not in (kernels / "full_results.json").read_text()


def test_workers_tune_keep_limits_and_hold_no_keys(ops, kernels, write_kernel, trace, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-a-real-key")
    monkeypatch.setenv("OPENAI_API_KEY", "not-a-real-key")
    write_kernel("abs.default", "import os\nraise ValueError('not-a-real-key' in os.environ.values())")
    write_kernel("cos.default", "def ENTRY(x): return bytes(1 << 31)")
    write_kernel("neg.default", NEGATE, "assert ENTRY.settings.autotune_effort == 'quick'")
    ops("eval", "--trace", trace, "--topn", 1, "--memory", 1, "--num-workers", 2, own_worker=True)
    reasons = [row["strict_reason"] for row in summary(kernels).values()]
    assert reasons == ["error: ValueError: False", "error: MemoryError:", ""]


def test_an_interrupted_run_resumes(ops, kernels, write_kernel, trace, tmp_path, device):
    started = tmp_path / "started"
    write_kernel("abs.default", NEGATE)
    write_kernel("cos.default", NEGATE)
    write_kernel(
        "neg.default", f"import os, time\nos.symlink(str(os.getpid()), {str(started)!r})\ntime.sleep(600)"
    )
    words = ["--ops-directory", kernels, "--trace", trace, "--device", device, "--dtype", "float32"]
    with subprocess.Popen(
        [sys.executable, "-m", "ferrion", "ops", "eval", *words, "--autotune-effort", "none"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as first:
        assert any(line.startswith(b"[2/3]") for line in first.stderr)
        while not started.is_symlink() and first.poll() is None:
            time.sleep(0.05)
        first.send_signal(signal.SIGINT)
        assert b"Traceback" not in first.stderr.read()
    assert first.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int(os.readlink(started)), 0)

    with (kernels / "progress.jsonl").open("a") as progress:
        progress.write('{"fingerprint": "cut sh')
    write_kernel("cos.default", NEGATE.replace("-x[tile]", "torch.cos(x[tile])"))
    write_kernel("neg.default", NEGATE)
    run = ops("eval", "--trace", trace, "--autotune-effort", "none")
    assert "[1/3, resumed] abs.default: fail" in run.err and run.err.count(", resumed]") == 1
    assert [row["strict_verdict"] for row in summary(kernels).values()] == ["fail", "pass", "pass"]
    assert not (kernels / "progress.jsonl").exists()


def test_a_kernels_text_stays_text(ops, kernels, write_kernel, trace):
    message = '=1+1,"</pre><script>alert(1)</script> | [a](b)\n\x1b[2J@é\udc80'
    write_kernel("neg.default", f"# <img src=x>\ndef ENTRY(x): raise ValueError({message!r})")
    run = ops("eval", "--trace", trace)
    assert run.status == 1 and "\x1b" not in run.out + run.err
    page = Page(kernels / "report.html")
    assert not page.tags & {"script", "img"}
    assert "<img src=x>" in page.text and "<script>alert(1)</script>" in page.text
    (row,) = summary(kernels).values()
    assert row["strict_reason"].startswith('error: ValueError: =1+1,"</pre>')
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in row.values())
    table = (kernels / "OVERALL_SUMMARY.md").read_text().splitlines()[-1]
    assert table.count("|") == 6 and "<" not in table and "[" not in table
    assert json.loads((kernels / "failed_tests.json").read_text())[0]["error_msg"].endswith(message)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--suite", "smoke"], "has no test for these operators"),
        (["--suite", "torchbench"], "needs a trace"),
        (["--suite", "facto"], "needs FACTO"),
        (["--trace", "absent.txt"], "there is no trace at absent.txt"),
        (["--trace", __file__], "line 1: expected"),
        (["--ops", "nge"], "Did you mean"),
        (["--ops", "mm"], "has no kernel for mm.default"),
        (["--ops-directory", "absent"], "absent is not a directory"),
        (["--ops-directory", os.path.dirname(__file__)], "holds no kernel"),
    ],
)
def test_testing_nothing_exits_with_2(ops, write_kernel, monkeypatch, words, cause):
    monkeypatch.setitem(sys.modules, "facto", None)
    write_kernel("neg.default", NEGATE)
    run = ops("eval", *words, "--log-level", "warning")
    assert run.status == 2 and cause in run.err and run.err.count("\n") == 1


def test_a_run_that_tests_nothing_keeps_the_last_report(ops, kernels, write_kernel):
    write_kernel("neg.default", NEGATE)
    (kernels / "report.html").write_text("earlier")
    assert ops("eval", "--suite", "smoke").status == 2
    assert (kernels / "report.html").read_text() == "earlier"


def test_facto_calls_take_the_suites_dtype_but_for_indices(ops, monkeypatch, tmp_path):
    call = [torch.arange(6).view(2, 3), 1, torch.tensor([[2], [0]])], {}, {}
    facto = types.SimpleNamespace(
        SpecDictDB={"gather.default": [call]},
        ArgumentTupleGenerator=lambda calls: types.SimpleNamespace(gen=lambda: calls),
    )
    for module in ("facto.inputgen.argtuple.gen", "facto.specdb.db"):
        monkeypatch.setitem(sys.modules, module, facto)
    run = ops("eval", "--backend", "builtin", "--ops", "gather", "--suite", "facto", "--log-dir", tmp_path)
    assert run.status == 0
    assert "((T([2, 3], f32), 1, T([2, 1], i64),), {})" in (tmp_path / "full_results.json").read_text()


def test_the_smoke_suite_times_the_built_in_relu(ops, tmp_path):
    run = ops("eval", "--backend", "builtin", "--ops", "relu", "--suite", "smoke", "--log-dir", tmp_path)
    assert run.status == 0 and float(summary(tmp_path)["relu"]["geomean_speedup"]) > 0


def test_scores_are_backendbench_means_over_groups():
    def timed(group, speedup):
        return Record("", "", group, bool(speedup), is_timed=True, kernel_ms=1, reference_ms=speedup)

    one = OperatorResult("a", "", [timed("fast", 2), timed("fast", 8), timed("slow", 0.5)])
    other = OperatorResult("b", "", [timed("wrong", 16), timed("wrong", None)])
    scores = Scores.of([one, other], 1.0, [])
    assert scores[:3] == pytest.approx((2 / 3, 2, 1 / 3))
    untimed = Scores.of([OperatorResult("a", "", [Record("", "", "group", True)])], 1.0, [])
    assert math.isnan(untimed.performance) and untimed.perf_at_p == 0
