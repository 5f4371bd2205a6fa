"""A call must find the code that is right for its arguments, however much it looks like an earlier one."""

import copy
import gc
import multiprocessing
import pickle
import sys
import threading
import types
import weakref

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug, exc
from torch.testing import assert_close

both_shape_modes = pytest.mark.parametrize("static_shapes", [True, False])


def untuned(fn, **settings):
    return ferrion.kernel(fn, autotune_effort="none", **settings)


def add(x, y, scale=1.0):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    for i, j in hl.tile(x.size()):
        out[i, j] = x[i, j] + y[i, j] * scale
    return out


def softmax(x):
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        out[rows, :] = torch.softmax(x[rows, :], dim=1)
    return out


@ferrion.kernel(autotune_effort="none")
def double(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t] = x[t] * 2
    return out


@both_shape_modes
def test_layouts_that_look_alike(device, static_shapes):
    kernel, store = untuned(add, static_shapes=static_shapes), torch.randn(2048, device=device)
    x = store[:512].view(16, 32)
    for y in [x, store[1:513].view(16, 32), store[:512].view(32, 16).t(), x[:1], x[:1].expand(16, 32), x]:
        assert_close(kernel(x, y), x + y)


def test_numbers_and_keywords_are_passed_at_run_time(device):
    kernel, x = untuned(add), torch.randn(5, 7, device=device)
    assert_close(kernel(x, x, 2.0), x * 3)
    assert_close(kernel(x, x, -0.5), x / 2)
    assert _debug.compiled_variants(kernel) == 1
    assert_close(kernel(x, x, 3), x * 4)
    assert_close(kernel(x, x, True), x * 2)
    assert_close(kernel(scale=4.0, y=x, x=x), x * 5)
    with pytest.raises(TypeError, match="'y'"):
        kernel(x)


def test_arguments_that_start_to_overlap(engine, device):
    def overwrite_then_read(a, b):
        out = torch.empty_like(a)
        for t in hl.tile(a.size(0)):
            before = b[t]
            a[t] = before + 1
            out[t] = b[t] - before
        return out

    kernel, (a, b) = untuned(overwrite_then_read), torch.zeros(2, 48, device=device)
    assert [kernel(a, other).mean().item() for other in (b, a, b)] == [0, 1, 0]


def test_a_lazily_negated_tensor_is_never_read_as_it_is_stored(device):
    z = torch.randn(9, dtype=torch.complex64, device=device)
    assert_close(double(z.imag), z.imag * 2)
    with pytest.raises(exc.UnsupportedPythonType, match="resolve_neg"):
        double(z.conj().imag)


def test_bytes_are_not_mistaken_for_a_packed_format(device):
    @ferrion.kernel(autotune_effort="none")
    def widen(holder):
        x = holder.tensor
        out = torch.empty(x.shape, device=x.device)
        for t in hl.tile(x.size(0)):
            out[t] = x[t].float()
        return out

    raw = torch.tensor([127, 129], dtype=torch.uint8, device=device)
    assert widen(types.SimpleNamespace(tensor=raw)).tolist() == [127, 129]
    assert widen(types.SimpleNamespace(tensor=raw.view(torch.float8_e8m0fnu))).tolist() == [1, 4]
    with pytest.raises(exc.TypeInferenceError, match="float4_e2m1fn_x2"):
        widen(types.SimpleNamespace(tensor=raw.view(torch.float4_e2m1fn_x2)))


def test_an_array_is_not_taken_for_a_tensor(device):
    @ferrion.kernel(autotune_effort="none")
    def copy(out, x):
        for t in hl.tile(out.size(0)):
            out[t] = x[t]

    with pytest.raises(exc.UnsupportedPythonType, match=r"(?s)ndarray.*x\[t\].*from_numpy"):
        copy(torch.empty(5, device=device), torch.ones(5).numpy())


def test_tensors_without_memory_reach_no_launch():
    result = double(torch.empty(8, device="meta"))
    assert result.is_meta and result.shape == (8,)


def test_a_hit_runs_no_python_but_the_host_code(native, device):
    x, called = torch.randn(40, device=device), []
    double(x)
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name) if event == "call" else None)
    try:
        double(x)
    finally:
        sys.setprofile(None)
    assert called == ["double"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_allocation_in_host_code_is_pytorchs(device, mode):
    def allocate(x, flag):
        out = torch.empty_like(x)
        for i in hl.grid(1):
            flag[i] = 1
        return out

    def facts(x):
        size = x.untyped_storage().nbytes()
        return type(x), x.shape, x.stride(), x.dtype, x.device, x.is_inference(), x.requires_grad, size

    kernel, x = untuned(allocate), torch.ones(6, 4, device=device)
    with mode(), _debug.engine("interpreter"):
        for like in x, x[2:], x.T, x[:, ::2], x[0, 0], x[:0], x.cfloat(), torch.nn.Parameter(x.half()):
            assert facts(kernel(like, x[0])) == facts(torch.empty_like(like))


def test_many_shapes_share_few_variants(device):
    kernel = untuned(softmax, static_shapes=False)
    with _debug.engine("interpreter"):
        for step in range(200):
            width = int(2 ** (4 + step * 11 / 200))
            x = torch.randn(2 + step % 3 * 7, width if step % 2 else width // 16 * 16, device=device)
            assert_close(kernel(x), x.softmax(1))
    assert _debug.compiled_variants(kernel) <= 12


def test_a_minimum_block_size_that_grows(device):
    @ferrion.kernel(static_shapes=False, config={"block_sizes": [4]})
    def in_one_tile(x):
        size = hl.register_block_size(x.size(0), x.size(0))
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0), block_size=size):
            out[t] = x[t] - x[t].sum(0)
        return out

    for length in (3, 30, 4, 30):
        x = torch.randn(length, device=device)
        assert_close(in_one_tile(x), x - x.sum())


def test_host_code_that_returns_early_decides_nothing(device):
    @ferrion.kernel(static_shapes=False, config={"block_sizes": [8]})
    def tile_sums(x):
        size = hl.register_block_size(x.size(0))
        out = x.new_zeros(ferrion.cdiv(x.size(0), size))
        if not x.numel():
            return out
        for t in hl.tile(x.size(0), block_size=size):
            out[t.id] = x[t].sum(0)
        return out

    assert tile_sums(torch.ones(0, device=device)).tolist() == []
    assert tile_sums(torch.ones(20, device=device)).tolist() == [8, 8, 4]


def test_threads_share_a_kernel_from_its_first_call(device):
    kernel, wrong = untuned(add, static_shapes=False), []

    def work(rows):
        for step in range(200):
            x = torch.full((rows, 16 + step % 2), float(step), device=device)
            if not torch.equal(kernel(x, x), x * 2):
                wrong.append((rows, step))
        wrong.remove(rows)

    threads = [threading.Thread(target=work, args=(rows,)) for rows in (3, 5, 7, 9)]
    wrong += [3, 5, 7, 9]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_and_compiles(native):
    large, small = torch.ones(1 << 20), torch.ones(11)
    double(large)

    def child():
        # PyTorch's own threads do not survive a fork, so its operators see only small slices.
        sys.exit(double(large)[-3:].tolist() + double(small)[-1:].tolist() != [2] * 4)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_calls_keep_no_references(device):
    x = torch.randn(40, device=device)
    double(x)
    gc.collect()
    references, blocks = sys.getrefcount(x), sys.getallocatedblocks()
    for _ in range(3000):
        double(x)
    assert sys.getrefcount(x) == references
    assert sys.getallocatedblocks() - blocks < 300


def test_a_dropped_kernel_and_its_arguments_are_freed(device):
    kernel, x = untuned(add, key=lambda x, y, scale: x.size(0)), torch.randn(5, 7, device=device)
    gc.disable()
    try:
        tensors = [weakref.ref(x), weakref.ref(kernel(x, x))]
        del x
        assert [each() for each in tensors] == [None, None]
    finally:
        gc.enable()
    kernel = weakref.ref(kernel)
    gc.collect()
    assert kernel() is None


def test_a_kernel_is_copied_and_pickled_like_a_function():
    assert copy.deepcopy(double) is double
    assert pickle.loads(pickle.dumps(double)) is double
    assert double.__name__ == "double"


def test_torch_compile_leaves_a_kernel_alone(device):
    kernel, x = untuned(add), torch.randn(5, 7, device=device)
    compiled = torch.compile(lambda x: kernel(x.sin(), x) + 1, backend="eager")
    for _ in range(2):
        assert_close(compiled(x), x.sin() + x + 1)


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
def test_launches_follow_the_current_stream(native):
    x, side = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    double(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        out = double(x.add_(1))
    side.synchronize()
    assert out.eq(2).all()


@needs_gpu
def test_a_first_call_during_capture_does_not_tune(native, empty_cache, capsys):
    kernel, x = ferrion.kernel(add, autotune_effort="quick"), torch.randn(64, 96, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel(kernel(x, x), x)
    assert "tuned" not in capsys.readouterr().err
    kernel(x, x)
    assert "tuned" in capsys.readouterr().err
    del kernel
    gc.collect()
    x.fill_(1)
    graph.replay()
    assert out.eq(3).all()


@needs_gpu
def test_the_interpreter_takes_gpu_tensors():
    x = torch.randn(9, 40, device="cuda")
    with _debug.engine("interpreter"):
        assert_close(untuned(add)(x[:, 1:], x[:, :-1]), x[:, 1:] + x[:, :-1])


@needs_gpu
def test_tensors_on_two_devices_are_refused():
    kernel, x = untuned(add), torch.randn(5, 7, device="cuda")
    kernel(x, x)
    with pytest.raises(exc.DeviceMismatch):
        kernel(x, x.cpu())


@pytest.mark.parametrize("engine", ["native", "interpreter"], indirect=True)
def test_a_cpu_tensor_may_start_at_any_byte(engine):
    @ferrion.kernel(autotune_effort="none")
    def square(out, x):
        for rows, columns in hl.tile(out.size()):
            out[rows, columns] = hl.dot(x[rows, :], x[:, columns]) + x[rows, columns]

    for offset in (0, 1, 6):
        buffers = [bytearray(offset + 4 * 37 * 37) for _ in range(2)]
        out, x = (torch.frombuffer(each, dtype=torch.float32, offset=offset).view(37, 37) for each in buffers)
        square(out, x.copy_(torch.randint(9, x.shape)))
        assert torch.equal(out, x @ x + x)
