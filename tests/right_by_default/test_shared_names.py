"""If two names may be one object at run time, an update in place gives Python's result or an error."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug, exc
from support import DEVICE, check


def by_rows(x, function):
    out = torch.empty_like(x)
    for r in hl.grid(x.size(0)):
        out[r, :] = function(x[r, :] + 0, x[r, 0] > 0)
    return out


def run(function):
    x = torch.tensor([[1.0, 2, 3], [-1, 5, 7]], device=DEVICE)
    with _debug.engine("interpreter" if DEVICE == "cpu" else "native"):
        found = ferrion.kernel(by_rows, autotune_effort="none")(x, function)
    check(found, torch.stack([function(row + 0, row[0] > 0) for row in x]))


def chosen_and_updated(v, flag):
    other = v * 2
    (v if flag else other).add_(1)
    return v + other


def rebound_in_one_arm(v, flag):
    alias = v
    if flag:
        v = v * 2
    v.add_(1)
    return alias


def origin_updated(v, flag):
    chosen = v if flag else v * 2
    v.add_(1)
    return chosen


def returned(v, flag):
    def pick():
        if flag:
            return v
        return v * 2

    pick().add_(1)
    return v


def chosen_list(v, flag):
    first, second = [v], [v * 2]
    chosen = first if flag else second
    chosen[0] = v * 5
    return first[0] + second[0]


def loop_that_may_not_run(v, flag):
    alias = v
    for _ in range(flag.int()):
        v = v * 2
    v.add_(1)
    return alias


def first_turn(v, flag):
    alias = v
    for _ in range(flag.int() + 1):
        v = v.add_(1) * 2
    return alias


def joined_by_a_turn(v, flag):
    before, total = v * 0, v * 0
    for _ in range(flag.int() + 2):
        v.add_(1)
        total, before = total + v - before, v
    return total


@pytest.mark.parametrize(
    "function",
    [
        chosen_and_updated,
        rebound_in_one_arm,
        origin_updated,
        returned,
        chosen_list,
        loop_that_may_not_run,
        first_turn,
        joined_by_a_turn,
    ],
)
def test_an_update_that_another_name_may_see_is_refused(function):
    with pytest.raises(exc.NotAllowedOnDevice, match="in place"):
        run(function)


def never_read_again(v, flag):
    start = v * 3
    total = start if flag else v * 2
    for _ in range(flag.int() + 1):
        total = total.mul_(2) + v
    return total.add_(1)


def nested(v, flag):
    total = v * 3
    if flag:
        if v.sum() > 9:
            total = total * 2
        total.add_(1)
    return total + v


def list_of_its_own(v, flag):
    parts = [v, v * 2]
    if flag:
        parts = [part + 1 for part in parts]
    parts[0] = parts[0] * 2
    return parts[0] + parts[1]


def only_read(v, flag):
    parts = [v]
    chosen = parts if flag else [v * 2]
    return chosen[0] + parts[0]


@pytest.mark.parametrize("function", [never_read_again, nested, list_of_its_own, only_read])
def test_an_update_that_no_other_name_sees(function):
    run(function)
