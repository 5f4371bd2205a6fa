"""Tuning must find fast configs, remember them, and otherwise leave no trace."""

import csv
import gc
import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import Config, exc
from ferrion._tuning.session import Session
from ferrion.autotuner import EnumFragment
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("native", "empty_cache")

TWO = [Config(block_sizes=[16]), Config(block_sizes=[64])]
COUNTER = None


def quickly(fn, **settings):
    return ferrion.kernel(fn, **({"autotune_effort": "quick", "autotune_budget_seconds": 600} | settings))


def double(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t] = x[t] * 2
    return out


def searches(capsys):
    return capsys.readouterr().err.count("ferrion: tuned")


def dropped(log):
    with open(f"{log}.csv", newline="") as file:
        return [row["dropped_because"] for row in csv.DictReader(file) if row["dropped_because"]]


def test_every_kind_of_write_happens_once(device, monkeypatch):
    @ferrion.kernel(configs=TWO)
    def update(x, same, total, options):
        options["steps"].add_(1)
        view = x.view(-1)
        for t in hl.tile(view.size(0)):
            view[t] = same[t] + 1
            hl.atomic_add(total, [t.index % 2], 1)
            COUNTER[t] += 1
        total[0] += 1000

    monkeypatch.setitem(globals(), "COUNTER", torch.zeros(100, device=device))
    x, steps = torch.zeros(2, 50, device=device), torch.zeros((), device=device)
    total = torch.zeros(2, dtype=torch.int32, device=device)
    version = x._version
    update(x, x.view(-1), total, {"steps": steps})
    assert (x.unique().tolist(), COUNTER.unique().tolist()) == ([1], [1])
    assert (total.tolist(), steps.item()) == ([1050, 50], 1)
    assert x._version > version


def test_a_kernel_that_host_code_calls_writes_once(device):
    @ferrion.kernel(config=TWO[0])
    def increment(x):
        for t in hl.tile(x.size(0)):
            x[t] += 1

    @ferrion.kernel(configs=TWO)
    def outer(x, y):
        increment(y)
        for t in hl.tile(x.size(0)):
            x[t] += 2

    with torch.inference_mode():
        x, y = torch.zeros(2, 40, device=device)
        outer(x, y)
    assert (x.unique().tolist(), y.unique().tolist()) == ([2], [1])


def test_random_numbers_are_those_of_an_untuned_call(device, tmp_path):
    def noisy(x):
        noise = torch.rand_like(x)
        for t in hl.tile(x.size(0)):
            noise[t] += x[t]
        return noise

    x, results = torch.zeros(100, device=device), []
    for configs in (TWO, TWO[:1]):
        torch.manual_seed(3)
        kernel = ferrion.kernel(noisy, configs=configs, autotune_log=tmp_path / "log")
        results.append((kernel(x), torch.rand(3, device=device)))
    assert_close(*results, rtol=0, atol=0)
    assert dropped(tmp_path / "log") == []


def with_flaws(x):
    flaw = hl.register_tunable("flaw", EnumFragment([0, 1, 2, 3, 4]))
    assert flaw != 3, "the host refuses"
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0) - (flaw == 1), block_size=32):
        out[t] = x[t] * (3 if flaw == 2 else 2)
    return out


@pytest.fixture
def staged_times(monkeypatch):
    """The flawed configs seem fastest, and of the right ones, 4 beats 0."""

    def time(session, built, rounds):
        return [[{"0": 3e-4, "4": 2e-4}.get(each.tunables["flaw"], 1e-4)] * rounds for each in built]

    monkeypatch.setattr(Session, "time", time)


def test_wrong_and_failing_candidates_are_dropped_and_the_fastest_wins(device, tmp_path, staged_times):
    x, configs = torch.randn(100, device=device), [Config(block_sizes=[], flaw=flaw) for flaw in (0, 1, 2, 4)]
    kernel = ferrion.kernel(with_flaws, configs=configs, autotune_log=tmp_path / "log")
    with pytest.warns(exc.ConfigsDisagree, match="2 in all, for differing from .*flaw=0"):
        assert_close(kernel(x), x * 2)
    assert kernel.bind([x]).config["flaw"] == 4
    assert sum("got NaN" in reason for reason in dropped(tmp_path / "log")) == 1
    assert len(ElementTree.parse(tmp_path / "log.svg").findall(".//*[@id='configs']//{*}use")) == 2


@pytest.mark.filterwarnings("ignore::ferrion.exc.ConfigsDisagree")
def test_the_search_covers_tunables_and_prints_its_winner(device, capsys, staged_times):
    x = torch.randn(100, device=device)
    assert_close(quickly(with_flaws)(x), x * 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert eval(line.partition("config=")[2])["flaw"] == 4


def test_overrides_hold_for_every_candidate(device):
    kernel = quickly(with_flaws, autotune_config_overrides={"flaw": 0, "num_warps": 1})
    config = kernel.autotune([torch.randn(100, device=device)])
    assert (config["flaw"], config["num_warps"]) == (0, 1)


@pytest.mark.filterwarnings("ignore::ferrion.exc.ConfigsDisagree")
def test_a_baseline_overrules_the_first_candidate(device):
    x, configs = torch.randn(100, device=device), [Config(block_sizes=[], flaw=flaw) for flaw in (2, 0)]
    assert_close(ferrion.kernel(with_flaws, configs=configs, autotune_baseline_fn=lambda x: x * 2)(x), x * 2)
    with pytest.raises(exc.AutotuneError, match="autotune_baseline_atol"):
        ferrion.kernel(double, configs=TWO, autotune_baseline_fn=lambda x: x * 2 + 0.5)(x)
    lenient = ferrion.kernel(
        double, configs=TWO, autotune_baseline_fn=lambda x: x * 2 + 0.5, autotune_baseline_atol=0.6
    )
    assert_close(lenient(x), x * 2)


def test_a_block_size_that_sizes_a_buffer_is_tuned(device):
    def total(x):
        size = hl.register_block_size(x.size(0))
        parts = x.new_empty(ferrion.cdiv(x.size(0), size))
        for t in hl.tile(x.size(0), block_size=size):
            parts[t.id] = x[t].sum(0)
        return parts.sum()

    x = torch.rand(300, device=device)
    assert_close(quickly(total)(x), x.sum())


def test_an_interrupt_leaves_the_inputs_alone_and_costs_nothing_later(device, request):
    # A background job starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    checks = []

    def interrupt_the_second(got, expected):
        checks.append(None)
        if len(checks) == 2:
            signal.raise_signal(signal.SIGINT)

    @ferrion.kernel(configs=TWO, autotune_baseline_accuracy_check_fn=interrupt_the_second)
    def increment(x):
        for t in hl.tile(x.size(0)):
            x[t] += 1

    x = torch.zeros(100, device=device)
    with pytest.raises(KeyboardInterrupt):
        increment(x)
    assert (len(checks), x.unique().tolist()) == (2, [0])
    increment(x)
    assert x.unique().tolist() == [1]


def test_a_kernel_that_prints_is_run_once(device, capfd):
    @ferrion.kernel(configs=TWO)
    def talk(x):
        for t in hl.tile(x.size(0)):
            print("hello", t.begin)
            x[t] = 1

    x = torch.zeros(10, device=device)
    talk(x)
    assert x.sum().item() == 10
    assert "tuned" not in capfd.readouterr().err


def test_a_tuned_config_is_found_again(device, capsys):
    x = torch.randn(100, device=device)
    for settings, expected in [({}, 1), ({}, 0), ({"key": lambda x: "other"}, 1)]:
        ferrion.kernel(double, configs=TWO, **settings)(x)
        assert searches(capsys) == expected


def test_the_log_explains_a_miss_and_a_new_shape_starts_from_the_nearest(device, monkeypatch, capfd):
    monkeypatch.setenv("FERRION_LOGS", "1")
    kernel = ferrion.kernel(double, configs=TWO)
    for length in (10, 1000, 900):
        capfd.readouterr()
        kernel(torch.randn(length, device=device))
    log = capfd.readouterr().err
    assert "double has no tuned config: the closest one was tuned for other shapes" in log
    assert "starts from the config for the sizes [1000]" in log


def test_a_config_says_where_it_came_from(device):
    x = torch.randn(100, device=device)
    for settings, origin in [
        ({"config": TWO[0]}, "given"),
        ({"autotune_effort": "none"}, "model"),
        ({"configs": TWO}, "search"),
        ({"configs": TWO}, "cache"),
    ]:
        (kernel := ferrion.kernel(double, **settings))(x)
        assert kernel.bind([x]).config.origin == origin
    assert "Config (tuned earlier)" in ferrion.explain(kernel, [x])


def test_a_miss_in_a_table_is_logged_once_or_else_raises(device, tmp_path, caplog):
    x, path = torch.randn(100, device=device), tmp_path / "table.json"
    kernel = ferrion.aot_kernel(double, table=path)
    kernel.table.record(kernel.table_row([x], {})._replace(config=TWO[0]))
    for each in (x, x[:50], x[:50]):
        assert_close(kernel(each), each * 2)
    assert [kernel.bind([each]).config.origin for each in (x, x[:50])] == ["table", "model"]
    (message,) = caplog.messages
    assert "table.json has no config for double(float32[50])" in message
    strict = ferrion.aot_kernel(double, table=path, strict_table=True)
    assert_close(strict(x), x * 2)
    with pytest.raises(exc.NotInTable, match=r"float32\[50\]"):
        strict(x[:50])


def test_the_callers_own_tuner_chooses_the_config(device):
    class ByLength:
        def __init__(self, bound, args):
            self.size = 2 if args[0].size(0) < 20 else bound.default_config().block_sizes[0] * 2

        def autotune(self):
            return {"block_sizes": [self.size]}

    kernel = quickly(double, autotuner_fn=ByLength)
    for x in (torch.randn(13, device=device), torch.randn(45, device=device)):
        assert_close(kernel(x), x * 2)
        assert kernel.bind([x]).config.block_sizes == [ByLength(kernel.bind([x]), [x]).size]


def test_a_launcher_takes_the_place_of_each_launch(device):
    def fill(x):
        for t in hl.tile(x.size(0)):
            x[t] = 1
        return x

    x, launched = torch.zeros(5, device=device), []
    run = ferrion.kernel(fill).bind([x]).compile_config(TWO[0])
    assert run(x, _launcher=lambda *args, **_: launched.append(args)).sum().item() == 0
    assert (len(launched), run(x).sum().item()) == (1, 5)


def test_a_changed_helper_is_tuned_anew(device, capsys):
    def apply(x, helper):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = helper(x[t])
        return out

    x = torch.randn(100, device=device)
    for helper in (lambda v: v + 1, lambda v: v + 2):
        assert_close(ferrion.kernel(apply, configs=TWO)(x, helper), helper(x))
        assert searches(capsys) == 1


def test_damaged_entries_cost_a_recompile(device, empty_cache, capsys):
    x = torch.randn(100, device=device)
    ferrion.kernel(double, configs=TWO)(x)
    entries = [path for path in empty_cache.rglob("*") if path.is_file()]
    assert sorted(path.parent.name for path in entries if path.parent.name != "compiler") == [
        "binary",
        "binary",
        "config",
    ]
    for path in entries:
        path.write_bytes(path.read_bytes()[:-9] + b"scribbled")
    for _ in range(2):
        assert_close(ferrion.kernel(double, configs=TWO)(x), x * 2)
    assert searches(capsys) == 2


def test_a_cache_that_cannot_be_written_is_no_error(device, empty_cache):
    empty_cache.write_text("a file where the directory should be")
    x = torch.randn(100, device=device)
    assert_close(ferrion.kernel(double, configs=TWO)(x), x * 2)


EIGHT_PROCESSES = """
import os, sys, torch, ferrion, ferrion.language as hl

@ferrion.kernel(configs=[{"block_sizes": [16]}, {"block_sizes": [64]}])
def double(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t] = x[t] * 2
    return out

def is_right(length):
    return double(torch.arange(length)).tolist() == list(range(0, 2 * length, 2))

for index in range(8):
    if os.fork() == 0:
        os._exit(not is_right(100 + index % 2))
assert [os.wait()[1] for _ in range(8)] == [0] * 8
print("children done", file=sys.stderr)
assert is_right(100) and is_right(101)
"""


def test_eight_processes_share_one_cache(tmp_path):
    (tmp_path / "script.py").write_text(EIGHT_PROCESSES)
    environment = os.environ | {"FERRION_INTERPRET": "0", "FERRION_SIMULATE": "0", "FERRION_LOGS": "1"}
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.endswith("children done\n"), "the parent should find everything in the cache"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tuning_takes_bounded_memory_and_gives_it_back():
    x = torch.randn(1 << 27, device="cuda")
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = quickly(double)(x)
    assert torch.cuda.memory_allocated() - before == out.nbytes
    flush_and_comparison = 400 << 20
    assert torch.cuda.max_memory_allocated() - before <= 3 * out.nbytes + flush_and_comparison
