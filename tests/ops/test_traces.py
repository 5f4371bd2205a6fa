"""Traces: reading them, writing them, and giving their calls values."""

import math

import ferrion.ops
import pyarrow
import pyarrow.parquet
import pytest
import torch
from ferrion import exc
from ferrion.ops._judge.notation import TensorSpec, parse, read_trace
from ferrion.ops._judge.traced import materialise
from ferrion.ops._names import overload_of

PRODUCT = "((T([96, 40], f16), T([40, 72], f16, stride=(1, 40))), {})"
SUM = "((T([3, 5], 'f32'), [0]), {'dtype': torch.float64})"
TRACE = f"""Operator: aten.mm.default
cnt: 4, {PRODUCT}
cnt: 1, {PRODUCT}
Operator: aten.sum.SymInt
cnt: 0, {SUM}
"""


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8"):
        (tmp_path / "trace.txt").write_bytes(text.encode(encoding))
        return read_trace(tmp_path / "trace.txt")

    return run


def test_a_trace_gives_its_distinct_calls(read):
    product, total = read(TRACE)
    assert (product.name, total.name) == ("mm.default", "sum.dim_IntList")
    assert product.arguments[0][1] == TensorSpec((40, 72), torch.float16, (1, 40))
    assert total.arguments == ((TensorSpec((3, 5), torch.float32, None), [0]), {"dtype": torch.float64})


def test_the_notation_has_words_for_all_that_traces_hold():
    args, kwargs = parse("((-inf, nan, None, True, 'tanh', -2, 1e-05), {'layout': torch.strided})")
    assert args[0] == -math.inf and math.isnan(args[1]) and args[2:] == (None, True, "tanh", -2, 1e-5)
    assert kwargs == {"layout": torch.strided}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TRACE.replace("\n", "\r\n"), "utf-8"),
        (TRACE, "utf-8-sig"),
        ("\n" + TRACE.replace("\n", " \n\n\t").rstrip(), "utf-8"),
    ],
    ids=["CRLF", "byte-order mark", "blank lines"],
)
def test_a_trace_reads_the_same_however_it_was_saved(read, text, encoding):
    assert read(text, encoding) == read(TRACE)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cnt: 1, ((T([3], f32),), {}", "never closed"),
        ("cnt: 1, ((T([3], f31),), {})", "`f31` is not part of the notation"),
        ("cnt: 1, ((T([-3], f32),), {})", "whole numbers"),
        ("cnt: 1, ((T([3], f32, [1, 1]),), {})", "one stride for each size"),
        ("cnt: 1, ((T([3]),), {})", "a tensor is written"),
        ("cnt: 1, T([3], f32)", "must be a pair"),
        ("count 1", "expected `Operator"),
    ],
)
def test_a_malformed_line_is_named(read, line, cause):
    with pytest.raises(exc.InvalidOperatorFile, match=r"trace\.txt, line 7") as raised:
        read(f"{TRACE}\n{line}\n")
    assert cause in str(raised.value)


def test_a_trace_is_never_evaluated(read, tmp_path):
    with pytest.raises(exc.InvalidOperatorFile, match="not part of the notation"):
        read(f"{TRACE}cnt: 1, ((open({str(tmp_path / 'made')!r}, 'w'),), {{}})")
    assert not (tmp_path / "made").exists()


def test_an_operator_that_pytorch_lacks_is_skipped_aloud(read, capsys):
    assert read(f"Operator: aten.mmm.default\ncnt: 1, {PRODUCT}\n{TRACE}") == read(TRACE)
    assert "line 2: skipped" in capsys.readouterr().err


def test_a_table_reads_as_the_text_does(read, tmp_path):
    columns = {
        "op_name": ["aten.mm.default", "aten.relu.default", "aten.sum.SymInt"],
        "args": [PRODUCT, "((T([3], f32),), {})", SUM],
        "included_in_benchmark": [True, False, True],
        "is_overhead_dominated_op": [False, False, True],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), table := tmp_path / "trace.parquet")
    assert read_trace(table) == read(TRACE)
    assert read_trace(table, only_overhead=True) == read(TRACE)[1:]
    with pytest.raises(exc.InvalidOperatorFile, match="is_overhead_dominated_op"):
        read_trace(tmp_path / "trace.txt", only_overhead=True)
    table.write_text(TRACE)
    with pytest.raises(exc.InvalidOperatorFile, match="not a parquet table"):
        read_trace(table)


def test_recorded_calls_run_again_with_valid_indices(tmp_path, device):
    table = torch.randn(7, 16, device=device, requires_grad=True)
    tokens = torch.randint(3, (4, 6), device=device)
    with ferrion.ops.record(tmp_path / "trace.txt") as counts:
        x = torch.nn.functional.max_pool2d(torch.embedding(table, tokens), 2)
        x = x.gather(1, tokens[:, :3, None].expand(4, 3, 3))[:, tokens[0, :1]]
        torch.nn.functional.cross_entropy(x.view(4, 3), tokens[:, 0]).backward()
    calls = read_trace(tmp_path / "trace.txt")
    assert {call.name for call in calls} == set(counts)
    assert {"embedding_dense_backward.default", "index.Tensor", "nll_loss_backward.default"} <= set(counts)
    assert "view.default" not in counts
    for call in calls:
        args, kwargs = materialise(overload_of(call.name), call.arguments, torch.Generator(device))
        overload_of(call.name)(*args, **kwargs)
