"""Each mistake gets its own class of error, which quotes the line marked `# here` and writes nothing."""

import os

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import exc

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")
MISTAKES = []


def raises(error):
    return lambda function: MISTAKES.append(pytest.param(function, error, id=function.__name__))


@raises(exc.NoDeviceLoopsInKernel)
def no_loop(x):  # here
    return x + 1


@raises(exc.NotAllowedOnDevice)
def update_that_misses_the_tensor(x):
    for t in hl.tile(x.size(0)):
        row = x[t]
        row.add_(1)  # here


@raises(exc.NotAllowedOnDevice)
def block_read_after_its_view_was_updated(x):
    for t in hl.tile(x.size(0)):
        row = x[t] * 2
        row.unsqueeze(0).add_(1)
        x[t] = row  # here


@raises(exc.NotAllowedOnDevice)
def view_read_in_a_loop_that_updates_its_block(x):
    for t in hl.tile(x.size(0)):
        row = x[t] * 2
        view = row[None]
        for _ in range(3):
            x[t] += view.sum(0)  # here
            row.add_(1)


@raises(exc.NestedGridLoop)
def root_under_if(x):
    if x.numel():
        for t in hl.tile(x.size(0)):  # here
            x[t] = 1


@raises(exc.TopLevelStatementBetweenLoops)
def statement_between_roots(x):
    for t in hl.tile(x.size(0)):
        x[t] = 1
    y = x + 1  # here
    for t in hl.tile(x.size(0)):
        x[t] = y[t]


@raises(exc.BarrierOnlyAllowedAtTopLevel)
def barrier_on_device(x):
    for t in hl.tile(x.size(0)):
        x[t] = 1
        hl.barrier()  # here


@raises(exc.LoopFunctionNotInFor)
def tile_as_a_value(x):
    tiles = hl.tile(x.size(0))  # here
    for t in tiles:
        x[t] = 1


@raises(exc.DeviceAPIOnHost)
def zeros_on_host(x):
    y = hl.zeros([4])  # here
    for t in hl.tile(x.size(0)):
        x[t] = y[t]


@raises(exc.CannotModifyHostVariableOnDevice)
def assigns_host_variable(x):
    total = 0
    for t in hl.tile(x.size(0)):
        total += x[t].sum()  # here
    return total


@raises(exc.CannotModifyHostVariableOnDevice)
def changes_host_list(x):
    totals = [0.0]
    for t in hl.tile(x.size(0)):  # here
        totals[0] = totals[0] + x[t].sum()
    return totals


@raises(exc.NestedDeviceLoopsConflict)
def two_running_tiles_on_one_axis(x):
    block = hl.register_block_size(x.size(0))
    for i in hl.tile(x.size(0), block_size=block):
        for j in hl.tile(3, block_size=block):  # here
            x[i] += (x[i][:, None] + x[j][None, :]).sum(1)


@raises(exc.CannotReadDeviceVariableOnHost)
def reads_device_variable(x):
    for t in hl.tile(x.size(0)):
        x[t] = last = x[t] + 1
    return last  # here


@raises(exc.SpecializeOnDevice)
def specializes_on_device(x):
    for t in hl.tile(x.size(0)):
        x[t] = hl.specialize(x.size(0))  # here


@raises(exc.SpecializeArgType)
def specializes_a_tensor(x):
    hl.specialize(x)  # here
    for t in hl.tile(x.size(0)):
        x[t] = 1


@raises(exc.FailedToUnpackTile)
def unpacks_one_tile(x):
    for i, j in hl.tile(1, x.size(0)):  # here
        x[i, j] = 1


@raises(exc.TileOfTile)
def tiles_a_tile(x):
    for outer in hl.tile(x.size(0)):
        for inner in hl.tile(outer):  # here
            x[inner] = 1


@raises(exc.UndefinedVariable)
def reads_name_of_finished_loop(x):
    for t in hl.tile(x.size(0)):
        for i in range(t.begin):
            last = x[i]
        x[t] = last  # here


@raises(exc.ControlFlowTensorMismatch)
def carried_axes_change(x):
    for t in hl.tile(x.size(0)):
        acc = hl.zeros([t])
        for k in hl.tile(x.size(0)):  # here
            acc = acc[:, None] + x[k][None, :]
        x[t] = acc.sum(1)


@raises(exc.CantCombineTypesInControlFlow)
def list_grows_in_real_loop(x):
    for t in hl.tile(x.size(0)):
        parts = []
        for k in hl.tile(x.size(0)):  # here
            parts.append(x[k].sum())
        x[t] = parts[0]


@raises(exc.StatementNotSupported)
def breaks_at_run_time(x):
    for i in hl.grid(x.size(0)):
        if x[i] > 0:
            break  # here


@raises(exc.StatementNotSupported)
def endless_while(x):
    for t in hl.tile(x.size(0)):
        while True:  # here
            x[t] = 1


@raises(exc.NotAllowedOnDevice)
def returns_from_device(x):
    for t in hl.tile(x.size(0)):
        x[t] = 1
        return  # here


@raises(exc.LimitExceeded)
def unrolls_too_much(x):
    for t in hl.tile(x.size(0)):
        for _ in hl.static_range(10**12):  # here
            pass
        x[t] = 1


@raises(exc.NestedKernelCallsNotSupported)
def calls_a_kernel(x):
    for t in hl.tile(x.size(0)):
        x[t] = fill(x[t])  # here


@raises(exc.TypeInferenceError)
def dtype_as_a_string(x):
    for t in hl.tile(x.size(0)):
        x[t] = x[t].to("float64") + 1  # here


@raises(exc.InvalidAPIUsage)
def function_of_torch_from_hl(x):
    for t in hl.tile(x.size(0)):
        x[t] = hl.exp(x[t])  # here


@raises(exc.TorchOpTracingError)
def method_without_meaning(x):
    for t in hl.tile(x.size(0)):
        x[t] = x[t].numpy()  # here


@raises(exc.TypeInferenceError)
def helper_fails(x):
    for t in hl.tile(x.size(0)):
        x[t] = broken_helper(x[t])


def broken_helper(value):
    return (value, value)[2]  # here


@ferrion.kernel(autotune_effort="none")
def fill(x):
    for t in hl.tile(x.size(0)):
        x[t] = 1


@pytest.mark.parametrize(("function", "error"), MISTAKES)
def test_mistake(function, error):
    x = torch.zeros(5, device=DEVICE)
    with pytest.raises(error) as raised:
        ferrion.kernel(function, autotune_effort="none")(x)
    assert raised.value.location.text.endswith("# here")
    assert not x.any()


def test_message_has_cause_line_caret_and_remedy():
    @ferrion.kernel
    def misspelt(x):
        for t in hl.tile(x.size(0)):
            x[t] = 1 + nowhere  # noqa: F821

    with pytest.raises(exc.UndefinedVariable) as raised:
        misspelt(torch.zeros(5, device=DEVICE))
    cause, file, line, caret, remedy = str(raised.value).splitlines()
    assert "`nowhere`" in cause and __file__ in file and remedy
    assert line[caret.index("^") :].startswith(("nowhere", "x[t]"))  # Python 3.10 keeps no columns.


def test_tensors_on_two_devices():
    @ferrion.kernel
    def copy(x, y):
        for t in hl.tile(x.size(0)):
            x[t] = y[t]

    with pytest.raises(exc.DeviceMismatch, match="meta"):
        copy(torch.zeros(5, device=DEVICE), torch.zeros(5, device="meta"))


def test_function_without_source():
    namespace = {"hl": hl}
    exec("def fill(x):\n    for t in hl.tile(4):\n        x[t] = 1", namespace)
    with pytest.raises(exc.SourceUnavailable):
        ferrion.kernel(namespace["fill"])(torch.zeros(4, device=DEVICE))


def test_language_outside_a_kernel():
    with pytest.raises(exc.NotInsideKernel):
        hl.tile(4)
