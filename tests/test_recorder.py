"""The recorder learns what host code does from PyTorch's dispatcher, however that code is spelled."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion._record import Operator, Recorder
from torch._subclasses.fake_tensor import FakeTensorMode


def partial_sums(x):
    size = hl.register_block_size(x.size(0))
    parts = x.new_zeros(ferrion.cdiv(x.size(0), size))
    source = x.reshape(-1)
    for t in hl.tile(source.size(0), block_size=size):
        parts[t.id] = source[t].sum(0)
    return parts.sum()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, FakeTensorMode])
def test_a_call_becomes_a_program(mode):
    with mode():
        x = torch.ones(100, 1)
        recorder = Recorder("partial_sums", [x])
        recorder.run(ferrion.kernel(partial_sums).host_code, [x], {})
    text = str(recorder.recording.program(parameters=[("x", x)]))
    assert text.partition("\n\n")[0].splitlines()[5:] == [
        "allocate m1",
        "fill m1: f32[4] strides [1] offset 0 with 0",
        "launch 0 [m0: f32[100] strides [1] offset 0, m1: f32[4] strides [1] offset 0] scalars []",
        'opaque "aten.sum.default" [m1: f32[4] strides [1] offset 0] writes [] makes '
        "[m2: f32[] strides [] offset 0]",
        "result m2: f32[] strides [] offset 0",
    ]
    assert recorder.recording.steps[-1].location.text.strip() == "return parts.sum()"


@pytest.mark.parametrize(
    ("work", "writes"),
    [
        (lambda x: torch.add(x, 1, out=x), True),
        (lambda x: torch.nn.functional.relu(x[1:], True), True),
        (lambda x: torch._foreach_mul_([x], 2), True),
        (lambda x: torch.nn.functional.batch_norm(torch.ones(3, 4), x, torch.ones(4), training=True), True),
        (lambda x: torch.nn.functional.batch_norm(torch.ones(3, 4), x, torch.ones(4)), False),
        (lambda x: x.clone().add_(1), False),
        (lambda x: x.unsqueeze_(0).requires_grad_(False) + torch.tensor(1j), False),
    ],
)
def test_writes_are_learned_from_the_operator(work, writes):
    x = torch.ones(4)
    with Recorder("work", [x]) as recorder:
        work(x)
    assert recorder.recording.writes(x) == writes
    assert not recorder.recording.captured
    operators = [step for step in recorder.recording.steps if isinstance(step, Operator)]
    assert str(recorder.recording.program()).count("opaque") == len(operators) > 0


def test_explain_shows_the_program(device):
    kernel = ferrion.kernel(partial_sums, config={"block_sizes": [4]})
    text = ferrion.explain(kernel, [torch.ones(50, 1, device=device)], show="program")
    assert "fill m1: f32[13] strides [1] offset 0 with 0\nlaunch 0" in text
    assert 'opaque "aten.sum.default"' in text
