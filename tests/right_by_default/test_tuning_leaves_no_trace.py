"""What host code does, it does once for each call, and tuning finds its configs all the same."""

import collections
import csv
import dataclasses
import itertools
import json
import logging
import os
import random
import subprocess
import sys
import threading

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import exc
from ferrion.autotuner import EnumFragment
from support import DEVICE, apply, check, host_only, ones, square

pytestmark = [pytest.mark.usefixtures("native"), pytest.mark.filterwarnings("error")]

TWO = [{"block_sizes": [16]}, {"block_sizes": [64]}]
CALLS = 0


def tuned(fn, configs=TWO, **settings):
    """Its `key` makes it search, while the cache still has the code of other tests."""
    salt = os.urandom(8)
    return ferrion.kernel(fn, configs=configs, key=lambda *_: salt, **{"autotune_effort": "quick"} | settings)


def timed_sizes(log):
    with open(f"{log}.csv", newline="") as file:
        return [json.loads(row["config"])["block_sizes"] for row in csv.DictReader(file) if row["time_us"]]


class Meter:
    total = 0

    def __init__(self):
        self.count = 0

    @property
    def read(self):
        self.count += 1

    def __call__(self):
        Meter.total += 1


def count_globally():
    global CALLS
    CALLS += 1


def effects(folder):
    """Each is a function with an effect, and one that counts how often it was had."""
    items, queue, counter, meter, dice = [], collections.deque(), itertools.count(), Meter(), random.Random(0)
    tensor, array, keyed = torch.zeros(1), torch.zeros(1), {Meter(): None}
    norm, generator = torch.nn.BatchNorm1d(1, momentum=0.5), torch.Generator().manual_seed(0)
    start, total = CALLS, Meter.total

    def draws_of(draw, fresh):
        return lambda: [fresh() for _ in range(99)].index(draw())

    def append_to_file():
        with open(folder / "effects", "a") as file:
            file.write("x")

    def write_through_numpy():
        array.numpy()[0] += 1

    twin = torch.Generator().manual_seed(0)
    return {
        "list": (lambda: items.append(1), lambda: len(items)),
        "deque": (lambda: queue.append(1), lambda: len(queue)),
        "iterator": (lambda: next(counter), lambda: next(counter)),
        "global": (count_globally, lambda: CALLS - start),
        "property": (lambda: meter.read, lambda: meter.count),
        "class": (meter, lambda: Meter.total - total),
        "key": (lambda: [each.read for each in keyed], lambda: next(iter(keyed)).count),
        "file": (append_to_file, lambda: len((folder / "effects").read_text())),
        "tensor": (lambda: tensor[:].add_(1), tensor.item),
        "numpy": (write_through_numpy, array.item),
        "module": (lambda: norm(torch.ones(2, 1)), lambda: -(1 - norm.running_mean).log2().item()),
        "random": (dice.random, draws_of(dice.random, random.Random(0).random)),
        "generator": (
            lambda: torch.rand(1, generator=generator),
            draws_of(lambda: torch.rand(1, generator=generator), lambda: torch.rand(1, generator=twin)),
        ),
    }


def total_with(x, early, middle, late):
    size = hl.register_block_size(x.size(0))
    early()
    parts = x.new_empty(ferrion.cdiv(x.size(0), size))
    middle()
    for t in hl.tile(x.size(0), block_size=size):
        parts[t.id] = x[t].sum(0)
    late()
    return parts.sum()


@pytest.mark.parametrize("kind", effects(None))
@pytest.mark.parametrize("place", ["early", "middle", "late"])
def test_an_effect_is_had_once(kind, place, tmp_path):
    effect, count = effects(tmp_path)[kind]
    args = [ones(100), *(effect if each == place else int for each in ("early", "middle", "late"))]
    kernel = tuned(total_with)
    bound = kernel.bind(args)
    check(kernel(*args), 100)
    ferrion.explain(kernel, args)
    assert bound.config == kernel.bind(args).config
    assert bound.config.origin == "search"
    assert count() == 1


def test_a_registered_size_is_tuned_between_effects(tmp_path):
    (effect, count), log = effects(tmp_path)["file"], tmp_path / "log"
    check(tuned(total_with, autotune_log=log)(ones(100), effect, int, int), 100)
    assert sorted(timed_sizes(log)) == [[16], [64]]
    assert count() == 1


def test_a_number_that_an_effect_may_depend_on_takes_the_cost_models_choice():
    seen = collections.deque()

    def logged(x):
        size = hl.register_block_size(x.size(0))
        seen.append(size)
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0), block_size=size):
            out[t] = x[t] * x[t]
        return out

    kernel, x = tuned(logged, None, autotune_budget_seconds=0), ones(50000)
    check(kernel(x), x)
    assert list(seen) == kernel.bind([x]).config.block_sizes == kernel.bind([x]).default_config().block_sizes


def test_a_module_with_state_whose_result_the_loop_reads():
    def normalised_relu(x, norm):
        y = norm(x)
        out = torch.empty_like(y)
        for i in hl.tile(y.size(0)):
            out[i, :] = y[i, :].relu()
        return out

    norm = torch.nn.BatchNorm1d(10, device=DEVICE).requires_grad_(False)
    kernel, args, calls = tuned(normalised_relu), (ones(200, 10) * 5, norm), []
    norm.register_forward_hook(lambda *_: calls.append(None))
    kernel.bind(args).to_code()
    kernel.autotune(args, force=False)
    kernel(*args)
    check(norm.running_mean, ones(10) * 0.5)
    assert len(calls) == norm.num_batches_tracked == 1


def test_an_optimiser_is_tuned_ahead_of_its_first_step():
    def step(weight):
        if (grad := weight.grad) is None:
            return
        for t in hl.tile(weight.size(0)):
            weight[t] -= grad[t]
        grad.zero_()
        weight.grad = None

    kernel, weight = tuned(step), torch.nn.Parameter(ones(100) * 3)
    weight.grad = ones(100)
    assert kernel.autotune([weight], force=False).origin == "search"
    kernel(weight)
    check(weight.detach(), ones(100) * 2)


def test_a_python_counter_in_an_argument():
    def step(weight, state):
        state["step"] += 1
        rate = 1 / state["step"]
        for t in hl.tile(weight.size(0)):
            weight[t] = weight[t] - rate
        return weight

    kernel, state, weight = tuned(step), {"step": 0}, ones(200)
    kernel.autotune([weight, state], force=False)
    check(kernel(kernel(weight, state), state), ones(200) - 1.5)


def test_host_code_that_cannot_be_rehearsed_is_tuned_in_its_call_and_ahead_of_it():
    @dataclasses.dataclass
    class Scale:
        value: float

    def scaled(x):
        size = hl.register_block_size(x.size(0))
        scale = Scale(2.0).value
        x.mul_(scale)
        for t in hl.tile(x.size(0), block_size=size):
            x[t] = x[t] * scale
        return x

    for ahead in (False, True):
        kernel, x = tuned(scaled), ones(100)
        if ahead:
            kernel.autotune([x], force=False)
        check(kernel(x), ones(100) * 4)
        assert kernel.bind([x]).config.origin == "search"


def test_a_loop_that_reads_what_host_code_has_stored_in_an_object():
    def total(x, holder):
        size = hl.register_block_size(x.size(0))
        holder.parts = x.new_empty(ferrion.cdiv(x.size(0), size))
        for t in hl.tile(x.size(0), block_size=size):
            holder.parts[t.id] = x[t].sum(0)
        return holder.parts.sum()

    holder = Meter()
    for length in (100, 1000):
        check(tuned(total)(ones(length), holder), length)


def test_a_registered_size_that_must_cover_its_axis_grows_with_it():
    @ferrion.kernel(static_shapes=False, autotune_effort="none")
    def softmax(x):
        size = hl.register_block_size(x.size(0))
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0), block_size=size):
            out[t] = torch.softmax(x[t], 0)
        return out

    for length in (100, 5000, 90, 5000, 100):
        check(softmax(ones(length)), ones(length) / length)


def test_a_later_loop_whose_bound_has_an_effect():
    def two_loops(x, bounds):
        for t in hl.tile(x.size(0)):
            x[t] += 1
        for t in hl.tile(next(bounds)):
            x[t] += 2
        return x

    kernel, args = tuned(two_loops, [{"block_sizes": [16, 4]}]), (ones(4), iter([2, 3]))
    check(kernel(*args), [4, 4, 2, 2])
    assert kernel.bind(args).config.block_sizes == [16, 4]


def test_candidates_are_compared_on_the_results_and_not_on_their_scratch():
    def through_scratch(x):
        scratch = x.new_zeros(2, x.size(0))
        row = hl.register_tunable("row", EnumFragment([0, 1]))
        for t in hl.tile(x.size(0), block_size=32):
            scratch[row, t] = x[t]
        return scratch.sum(0) + torch.rand(1, device=x.device).floor()

    kernel = tuned(through_scratch, [{"row": 0}, {"row": 1}])
    check(kernel(ones(100)), ones(100))


def test_a_disagreement_after_the_last_loop_is_reported():
    def uneven(x):
        size = hl.register_block_size(x.size(0))
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0), block_size=size):
            out[t] = x[t]
        return out * size

    with pytest.warns(exc.ConfigsDisagree, match=r"\[64\].* got 64 where 16 was expected"):
        tuned(uneven)(ones(100))


def test_a_baseline_that_works_in_place_leaves_the_arguments_alone():
    @ferrion.kernel(config=TWO[0])
    def increment(x):
        for t in hl.tile(x.size(0)):
            x[t] += 1
        return x

    def twice_plus_one(x):
        x.mul_(2)
        for t in hl.tile(x.size(0)):
            x[t] += 1
        return x

    check(
        tuned(twice_plus_one, autotune_baseline_fn=lambda x: increment(x.mul_(2)))(ones(100)), ones(100) * 3
    )


def test_a_loop_draws_seeds_exactly_when_its_trace_needs_them():
    kernel, x, dropout = (
        tuned(apply),
        ones(1000),
        torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Dropout(0.5)),
    )

    def results(*modes):
        torch.manual_seed(0)
        return [kernel(x, dropout.train(mode)) for mode in modes]

    first, unchanged, second = results(True, False, True)
    check(unchanged, x)
    check(torch.stack(results(True, True)), torch.stack([first, second]))
    assert 150 < (first == 4).sum() < 350 and not torch.equal(first, second)


def test_another_threads_random_numbers_never_repeat():
    drawn, done = [], threading.Event()

    def noisy(x):
        for t in hl.tile(x.size(0)):
            x[t] += 1
        return x + torch.rand(1).to(x.device)

    def loader():
        while not done.wait(0.001):
            drawn.append(torch.randint(1 << 62, []).item())

    (thread := threading.Thread(target=loader)).start()
    try:
        tuned(noisy)(ones(100))
    finally:
        done.set()
        thread.join()
    assert len(set(drawn)) == len(drawn) > 1


@host_only
def test_a_cache_too_large_to_copy_takes_the_cost_models_config(caplog):
    def store(cache, slots, values):
        for t in hl.tile(slots.size(0)):
            cache[slots[t], :] = values[t, :]

    cache, slots = torch.empty(3 << 20, 256), torch.tensor([5, 3000000])
    kernel, args = tuned(store, None), (cache, slots, ones(2, 256))
    with caplog.at_level(logging.INFO, "ferrion"):
        kernel(*args)
    check(cache[slots], ones(2, 256))
    assert kernel.bind(args).config.origin == "model"
    assert "too little memory" in caplog.text


def test_no_clock_chooses_the_config_when_results_must_repeat():
    kernel, x = tuned(square, None), ones(100)
    torch.use_deterministic_algorithms(True)
    try:
        kernel(x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert kernel.bind([x]).config.origin == "model"


FORK = """
import os, signal, torch, ferrion, ferrion.language as hl

@ferrion.kernel(configs=[{"block_sizes": [1024]}, {"block_sizes": [4096]}])
def increment(x):
    for t in hl.tile(x.size(0)):
        x[t] += 1

torch.set_num_threads(2)
x = torch.ones(1 << 20) * 2
if os.fork() == 0:
    signal.alarm(120)
    increment(x)
    os._exit(x[-1].item() != 3 or increment.bind([x]).config.origin != "search")
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(DEVICE != "cpu", reason="CUDA does not survive a fork")
def test_tuning_in_a_child_whose_parent_has_used_its_threads(tmp_path, empty_cache):
    (tmp_path / "script.py").write_text(FORK)
    environment = os.environ | {"FERRION_INTERPRET": "0", "FERRION_SIMULATE": "0"}
    subprocess.run([sys.executable, tmp_path / "script.py"], env=environment, check=True)
