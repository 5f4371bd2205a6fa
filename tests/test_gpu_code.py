"""The benchmarks' default kernels compile to the machine code that they are meant to. No GPU is needed."""

import importlib.util
import math
import re
import sys
from pathlib import Path

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug


def load_workloads():
    spec = importlib.util.spec_from_file_location(
        "workloads", Path(__file__).parents[1] / "benchmarks/workloads.py"
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.load("ferrion")


WORKLOADS = load_workloads()


@pytest.mark.parametrize("name", WORKLOADS)
def test_default_configs_neither_spill_nor_serialise(name):
    workload = WORKLOADS[name]
    (code,) = _debug.code(workload.kernel, workload.inputs("meta"), target="sm_90")
    assert code.cubin
    assert code.spilled_bytes == 0
    assert "C75" not in code.log
    assert ("wgmma.mma_async" in code.source) == (workload.flops is not None) or name == "linear_decode"
    if "setmaxnreg" in code.source:
        # With fewer at launch than the split counts on, the consumers would wait for ever.
        assert code.registers in (65536 // (code.threads * blocks) // 8 * 8 for blocks in (1, 2))


@pytest.mark.parametrize(
    ("target", "name", "used", "unused"),
    [
        ("sm_75", "fp8_linear", ["m16n8k8.row.col.f32.f16.f16", "ldmatrix"], ["cp.async"]),
        ("sm_75", "softmax", ["#define NO_PAIRS"], []),
        ("sm_80", "attention", ["mma.sync", "ldmatrix", "cp.async"], []),
        ("sm_80", "fp8_linear", ["m16n8k16.row.col.f32.f16.f16", "#define NO_FP8"], []),
        ("sm_86", "matmul", ["mma.sync", "cp.async.cg"], []),
        ("sm_89", "fp8_linear", ["m16n8k32.row.col.f32.e4m3.e4m3", "cp.async.cg"], []),
        ("sm_100", "attention", ["mma.sync", "cp.async.bulk.tensor"], ["wgmma"]),
        ("sm_100", "softmax_long", ["__cluster_dims__"], []),
        ("sm_120", "matmul", ["mma.sync", "tensor.2d.shared::cta.global"], ["wgmma", "shared::cluster"]),
    ],
)
def test_other_gpus_use_what_they_have(target, name, used, unused):
    workload = WORKLOADS[name]
    (code,) = _debug.code(workload.kernel, workload.inputs("meta"), target=target)
    assert code.cubin
    assert [text for text in used + unused if text in code.source] == used


def test_indices_full_of_divisions_get_few_lanes_for_each_thread():
    """With more, NVRTC takes up to a minute."""

    def scrambled(out, x, radices):
        for t in hl.tile(out.size(0)):
            total = hl.zeros([t])
            for turn in hl.tile(x.size(0)):
                index = t.index[:, None] + turn.index[None, :]
                for radix in radices:
                    index = index // radix + index % radix
                total = total + x[index].sum(1)
            out[t] = total

    arguments = torch.empty(1 << 20, device="meta"), torch.empty(4096, device="meta"), (3,) * 6
    config = _debug.candidates(scrambled, arguments, "sm_90")[0]
    assert math.prod(config.block_sizes) <= 4 * 32 * config.num_warps


def test_a_short_scanned_range_is_one_tile():
    def scan(x):
        for t in hl.tile(x.size(0)):
            x[t, :] = x[t, :].cumsum(0)

    configs = _debug.candidates(scan, [torch.empty(6, 4, device="meta")], "sm_90")
    assert {tuple(config["block_sizes"]) for config in configs} == {(8,)}


def test_whole_tiles_move_16_bytes_with_no_mask():
    workload = WORKLOADS["swiglu"]
    (code,) = _debug.code(workload.kernel, workload.inputs("meta"), target="sm_90", nvrtc=False)
    assert "ld.global.nc.v4.b32" in code.source
    assert "st.global.v4.b32" in code.source
    assert "@p" not in code.source
    assert "g = gate[r, c].to(torch.float32)" in code.source


def test_multiply_adds_mask_no_sum_with_their_counter():
    """NVRTC 13.0 compiled such an address without its mask."""

    @ferrion.kernel(dot_precision="ieee")
    def product(out, a, b):
        for rows, columns in hl.tile(out.size(), block_size=[128, 16]):
            out[rows, columns] = hl.dot(a[rows, :], b[columns, :].T)

    arguments = [torch.empty(shape, device="meta") for shape in ((256, 48), (256, 32), (48, 32))]
    (code,) = _debug.code(product, arguments, target="sm_90", nvrtc=False)
    assert re.search(r"for \(int k_\d+", code.source) and not re.search(r"\(k_\d+ \+ r_\d+\)", code.source)


def test_names_and_comments_stay_text():
    @ferrion.kernel
    def exp(größe, int):
        for t in hl.tile(größe.size(0)):
            print('*/ "%s" ??/ \\', t.begin)  # ends in a backslash \
            int[t] = größe[t] + 1

    (code,) = _debug.code(exp, (torch.zeros(8), torch.zeros(8)), target="sm_90")
    assert code.cubin
