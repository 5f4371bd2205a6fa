"""Kernel directories: names, `init`, the choice among attempts, and `export`."""

import ferrion.ops
import pytest
import torch
from ferrion import exc
from ferrion.ops import _directory
from ferrion.ops._names import canonical, folder_of, name_of_folder


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("add.Tensor", "add__Tensor"),
        ("add_.Tensor", "add___Tensor"),
        ("relu.default", "relu__default"),
        ("__lshift__.Scalar", "__lshift____Scalar"),
        ("linalg__powsum.default", "linalg__powsum__default"),
    ],
)
def test_a_folder_names_its_overload(name, folder):
    assert (folder_of(name), name_of_folder(folder)) == (folder, name)


@pytest.mark.parametrize("text", ["relu", " aten.relu.default", "torch.ops.aten.relu", "relu__default"])
def test_the_ways_to_name_an_operator(text):
    assert canonical(text) == "relu.default"


def test_init_makes_the_most_used_operators_and_no_candidate(ops, kernels):
    assert ops("init").status == 0
    folders = {each.name for each in kernels.iterdir()}
    assert len(folders) == 100 and {"add__Tensor", "add___Tensor", "mm__default"} <= folders
    assert _directory.candidates(kernels) == {}
    for folder in folders:
        with pytest.raises(ferrion.ops.Declined):
            entry = _directory.load(kernels / folder / f"{folder}_template.py")
            entry(*[None] * entry.__code__.co_argcount)


def test_init_keeps_what_is_there(ops, kernels):
    ops("init", "--ops", "add.Tensor")
    template = kernels / "add__Tensor" / "add__Tensor_template.py"
    assert "def add__Tensor_kernel_impl(self, other, *, alpha=1):" in template.read_text()
    template.write_text("mine")
    ops("init", "--ops", "add.Tensor,relu")
    assert template.read_text() == "mine"
    assert sorted(each.name for each in kernels.iterdir()) == ["add__Tensor", "relu__default"]


@pytest.mark.parametrize(
    ("given", "meant"), [("rleu", "relu.default"), ("masked_fill", "masked_fill.Tensor")]
)
def test_an_unknown_operator_gets_a_suggestion(ops, kernels, given, meant):
    run = ops("init", "--ops", f"mm,{given}")
    assert run.status == 2 and f"Did you mean {meant}" in run.err and run.err.count("\n") == 1
    assert not kernels.exists()


def test_the_recorded_choice_wins_and_is_exported_alone(ops, kernels, write_kernel, tmp_path):
    first, second = (write_kernel("relu.default", f"ENTRY = lambda x: {n}", attempt=n) for n in (1, 2))
    assert _directory.candidates(kernels) == {"relu.default": first}
    _directory.choose(second)
    assert _directory.candidates(kernels) == {"relu.default": second}
    assert ops("export", tmp_path / "out").status == 0
    assert [each.read_text() for each in (tmp_path / "out").glob("*/*")] == [second.read_text()]
    assert "is not empty" in ops("export", tmp_path / "out").err
    second.unlink()
    with pytest.raises(exc.InvalidOperatorFile, match="names no candidate"):
        _directory.candidates(kernels)


def test_the_exported_library_is_a_kernel_directory(ops, tmp_path, device):
    assert ops("export", "--backend", "builtin", tmp_path / "out").status == 0
    x = torch.randn(9, device=device)
    with ferrion.ops.enable(tmp_path / "out") as installed:
        y = -x
    assert len(installed.usage) >= 100 and installed.usage["neg.default"].native == 1
    assert torch.equal(y, -x)


def test_a_kernel_saved_on_windows_is_compiled(kernels, write_kernel, device):
    source = """
        @ferrion.kernel(autotune_effort="none")
        def ENTRY(x):
            out = torch.empty_like(x)
            for tile in hl.tile(x.size(0)):
                out[tile] = -x[tile]
            return out
    """
    file = write_kernel("neg.default", source)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    x = torch.randn(9, device=device)
    assert torch.equal(_directory.load(file)(x), -x)
