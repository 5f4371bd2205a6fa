"""A few random kernels on every engine, and the generator's own tools. Longer runs: `docs/testing.md`."""

from pathlib import Path

import pytest
from ferrion._random_kernels import check, generate, is_small, reference
from ferrion._random_kernels.case import Case, Line
from ferrion._random_kernels.shrink import shrink
from ferrion._random_kernels.worker import failures, replay


@pytest.mark.parametrize("seed", range(24))
def test_random_kernel_matches_pytorch(seed):
    case = generate(seed)
    # The eager mode takes minutes for some of the large ones.
    engines = [engine for engine in check.ENGINES if engine != "eager" or is_small(seed)]
    assert not failures(case, engines), case.source()


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parent.glob("random_kernels/saved/*.txt")), ids=lambda file: file.stem
)
def test_a_kernel_that_once_failed(file):
    assert replay(file)


def test_a_saved_case_reads_back():
    case = generate(3)
    copy, header = Case.from_text(case.to_text(engine="native"))
    assert (copy.to_text(**header), copy.used()) == (case.to_text(engine="native"), case.used())


def root(case):
    return next(line for line in case.lines if line.text.startswith("for "))


def test_a_wrong_result_is_found_and_shrunk():
    case = generate(3)
    target = case.used()[0][0]
    # Only the reference adds 1.
    flaw = Line(
        f"hl.atomic_max({target.name}, [{', '.join('0' * len(target.shape))}], torch.full([], 7« + 1»))"
    )
    root(case).body.append(flaw)
    failure = check.check(case, "interpreter", reference.run(case))
    assert failure.kind == "wrong result"
    small, _ = shrink(case, failure, seconds=60)
    assert [line.text for line in root(small).body] == [flaw.text]
