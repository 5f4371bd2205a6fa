"""Ferrion's errors and warnings, under Helion's names.

Each error has a cause, a remedy and, where there is one, the place in the user's source.
"""

from __future__ import annotations

from typing import Any, NamedTuple


class Location(NamedTuple):
    file: str
    line: int
    """Counted from 1."""
    column: int
    """Counted from 0, in characters."""
    text: str

    def quote(self) -> str:
        """The line as a traceback shows it, with a caret under the column."""
        shown = self.text.strip()
        indent = len(self.text) - len(self.text.lstrip())
        caret = " " * max(self.column - indent, 0) + "^"
        return f'  File "{self.file}", line {self.line}\n    {shown}\n    {caret}'


class Base(RuntimeError):
    remedy = ""
    """What to do instead. A class states the usual remedy, and an instance may have its own."""

    def __init__(self, cause: object = "", remedy: str = "", location: Location | None = None) -> None:
        super().__init__(cause)
        self.cause = str(cause)
        self.remedy = remedy or self.remedy
        self.location = location

    def __str__(self) -> str:
        quoted = self.location.quote() if self.location else ""
        return "\n".join(part for part in (self.cause, quoted, self.remedy) if part)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.remedy, self.location)


class BaseError(Base):
    pass


class BaseWarning(Base, UserWarning):
    pass


def _from_native(kind: str, cause: str, remedy: str, location: tuple[str, int, int, str] | None) -> Base:
    error: type[Base] = globals().get(kind, InternalError)
    return error(cause, remedy, Location(*location) if location else None)


# The structure of a kernel


class NoDeviceLoopsInKernel(BaseError):
    remedy = "Add a loop such as `for tile in hl.tile(n):`, or remove the decorator."


class NestedGridLoop(BaseError):
    remedy = "Make the loop a direct statement of the function, and put the condition inside it."


class TopLevelStatementBetweenLoops(BaseError):
    remedy = "Move the statement before the first loop or after the last, or write two kernels."


class BarrierOnlyAllowedAtTopLevel(BaseError):
    remedy = "Write `hl.barrier()` as a statement of its own between two root loops."


class LoopFunctionNotInFor(BaseError):
    remedy = "Use it directly in a `for` statement of the kernel: `for tile in hl.tile(n):`."


class NestedKernelCallsNotSupported(BaseError):
    remedy = "Call the kernels one after the other, or make the inner one a plain function."


class NotInsideKernel(BaseError):
    remedy = "Call it inside a function decorated with `@ferrion.kernel`."


class NoTensorArgs(BaseError):
    remedy = "Pass at least one tensor, so that the kernel knows its device."


class SourceUnavailable(BaseError):
    remedy = "Define the kernel with `def`, in a file or a notebook cell."


class DecoratorAfterHelionKernelDecorator(BaseError):
    remedy = "Put `@ferrion.kernel` next to the `def`, below all other decorators."


# Host code against device code


class HostTensorDirectUsage(BaseError):
    remedy = "Index it first, as in `x[tile]` or `x[:]`, or compute on it before the loop."


class CannotModifyHostVariableOnDevice(BaseError):
    remedy = "Use a new name inside the loop, or store into a tensor: `out[tile] = value`."


class CannotReadDeviceVariableOnHost(BaseError):
    remedy = "Store the value into a tensor inside the loop, and read that tensor."


class DeviceAPIOnHost(BaseError):
    remedy = "Move the call inside an `hl.tile` or `hl.grid` loop, or use a `torch` function here."


class SpecializeOnDevice(BaseError):
    remedy = "Call `hl.specialize` before the loop."


class SpecializeArgType(BaseError):
    remedy = "Pass an int or a sequence of ints."


class AtomicOnDeviceTensor(BaseError):
    remedy = "Make the target a tensor that is passed in or allocated before the loop."


class DeviceTensorSubscriptAssignmentNotAllowed(BaseError):
    remedy = "Blocks are immutable: build the new one with `torch.where`."


class ClosureMutation(BaseError):
    remedy = "Return the new value instead."


class GlobalMutation(BaseError):
    remedy = "Return the new value instead."


class UnsupportedPythonType(BaseError):
    pass


class DeviceMismatch(BaseError):
    remedy = "Move all tensors to one device."


# Tiles


class IncorrectTileUsage(BaseError):
    remedy = "A tile is an index or a dimension. For numbers use `.index`, `.begin`, `.end` or `.id`."


class FailedToUnpackTile(BaseError):
    remedy = "Give `hl.tile` one size for each name: `for i, j in hl.tile([m, n]):`."


class OverpackedTile(BaseError):
    remedy = "Unpack the tiles: `for (tile,) in hl.tile([n]):`, or write `hl.tile(n)`."


class TileOfTile(BaseError):
    remedy = "To cut a tile further, write `hl.tile(tile.begin, tile.end)`."


class InvalidTileRange(BaseError):
    remedy = "Write the lower bound first: `hl.tile(begin, end)`. A block size is `block_size=`."


class InvalidJaggedTileUsage(BaseError):
    pass


class NestedDeviceLoopsConflict(BaseError):
    pass


class InvalidDeviceForLoop(BaseError):
    remedy = "Loop over `hl.tile`, `hl.grid`, `range`, `hl.static_range`, a tuple or a list."


class RegisterTunableArgTypes(BaseError):
    remedy = 'Write `hl.register_tunable("name", PowerOfTwoFragment(1, 64))`.'


class TunableTypeNotSupported(BaseError):
    remedy = "A tunable is an int, a float or a bool."


class TunableNameConflict(BaseError):
    remedy = "Give each tunable its own name."


# Shapes and types


class TypeInferenceError(BaseError):
    pass


class RankMismatch(TypeInferenceError):
    pass


class ShapeMismatch(BaseError):
    pass


class InvalidIndexingType(TypeInferenceError):
    pass


class InvalidSliceStep(BaseError):
    pass


class TensorSliceBound(BaseError):
    pass


class DotBatchDimensionMismatch(BaseError):
    pass


class ShapeSpecializingAllocation(BaseError):
    pass


class DataDependentOutputShapeNotSupported(BaseError):
    pass


class TorchOpTracingError(BaseError):
    pass


class InvalidAPIUsage(BaseError):
    pass


class InputTensorNumelExceedsIndexType(BaseError):
    remedy = "Leave `index_dtype` unset, or set it to `torch.int64`."


# Control flow


class ControlFlowTensorMismatch(BaseError):
    remedy = "Give it the same dtype and axes on every path, with `.to(...)` or `hl.zeros`."


class CantCombineTypesInControlFlow(BaseError):
    remedy = "Make it a block on every path, as in `hl.full([], 0.0)`."


class StatementNotSupported(BaseError):
    pass


class NotAllowedOnDevice(BaseError):
    pass


class BreakpointInDeviceLoopRequiresInterpret(NotAllowedOnDevice):
    remedy = "Pass `ref_mode=ferrion.RefMode.EAGER`, or set FERRION_REF_MODE=eager."


class DeviceLoopElseBlock(StatementNotSupported):
    remedy = "Put the statements after the loop."


class UndefinedVariable(BaseError):
    remedy = "A name first bound inside a device loop or branch ends with it: bind it before."


# Configs, limits and the machine


class InvalidConfig(BaseError):
    pass


class NotInTable(InvalidConfig):
    remedy = "Add these arguments to the table with `ferrion tune`."


class InvalidSetting(BaseError, ValueError):
    pass


class AutotuneError(BaseError):
    pass


class NoConfigFound(BaseError):
    pass


class LimitExceeded(BaseError):
    pass


class Unsupported(BaseError):
    pass


class MissingDependency(BaseError):
    pass


class DeviceError(BaseError):
    pass


class InvalidIr(BaseError):
    pass


class SimulationFault(BaseError):
    pass


class UnknownOperator(BaseError):
    pass


class InvalidOperatorFile(BaseError):
    """A kernel directory, a candidate or a trace cannot be read."""


class ProviderError(BaseError):
    """A language model's server refused or failed."""


class InternalError(BaseError):
    remedy = "This is a bug in Ferrion; please report it."


# What would otherwise be a wrong result


class IndexOutOfRange(BaseError, IndexError):
    pass


class AssertionFailed(BaseError, AssertionError):
    pass


class TileDependence(BaseError):
    remedy = "Take the whole dimension with `:`, or fix the tile with `block_size=`."


class NotDeterministic(BaseError):
    remedy = "Sum in an inner loop, or turn `torch.use_deterministic_algorithms` off around the call."


class NoDerivative(BaseError):
    remedy = "Give the kernel a backward in a `torch.autograd.Function`, or detach its arguments."


class Untraceable(BaseError):
    remedy = "Read the value in host code, before the loop, and bind it to a name."


class RacingStores(BaseError):
    remedy = "Walk that dimension in an inner loop, or combine the values with `hl.atomic_add`."


# Other ranks


class NotSymmetric(BaseError):
    remedy = "Allocate it with `ferrion.symm_mem.empty`, and give it to `rendezvous` on every rank."


class RankError(BaseError):
    remedy = "The group's results are void until every rank has called `ferrion.symm_mem.reset`."


class RankTimeout(RankError):
    remedy = (
        "Look for a rank that has ended, or that makes other calls or has other shapes. "
        "FERRION_RANK_TIMEOUT sets the seconds, and `ferrion.symm_mem.reset` lets the group go on."
    )


class RankDisagreement(RankError):
    remedy = "All ranks of a group must make the same calls, with the same shapes and configs."


class SignalPadTooSmall(RankError):
    remedy = "Choose larger block sizes, or call `ferrion.symm_mem.set_signal_pad_size` before allocating."


class RepeatedRendezvous(BaseWarning):
    """Symmetric memory is allocated for each call, which costs far more than the call."""


# Ferrion accepts what Helion reports with these. They exist for `except` clauses and `ignore_warnings`.


class BackendUnsupported(BaseError):
    pass


class BarrierRequiresPersistent(BaseError):
    pass


class ClosuresNotSupported(BaseError):
    pass


class CrossLoopSchedulingError(BaseError):
    pass


class CrossRootDeviceValue(BaseError):
    pass


class EmptyDeviceLoopAfterDCE(BaseError):
    pass


class LoopDependencyError(BaseError):
    pass


class UnsupportedSplitOperation(BaseError):
    pass


class BlockSizeIgnoredInInterpretMode(BaseWarning):
    pass


class NoAOTHeuristicWarning(BaseWarning):
    pass


class ProcessGroupNameNotFound(BaseWarning):
    pass


class ConfigRequestDropped(BaseWarning):
    pass


class FastMathUnused(BaseWarning):
    pass


class TensorOperationInWrapper(BaseWarning):
    pass


class TensorOperationsInHostCall(BaseWarning):
    pass


class TiledKMatmulAccumulationWarning(BaseWarning):
    pass


class WrongDevice(BaseWarning):
    pass


class ConfigsDisagree(BaseWarning):
    pass


class SlowFallback(BaseWarning):
    """A kernel runs correctly, but not as fast as it was meant to."""
