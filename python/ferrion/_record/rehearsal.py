"""Records what host code is going to do, without any of it reaching the user's program.

A call needs its config in the middle of host code, and the config depends on what comes later. So the
statements that remain are run in a sandbox, under a recorder that keeps their writes private. One that the
sandbox cannot run is left out. A rehearsal only advises: the call then goes on, once, and is traced anew.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import inspect
import opcode
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import torch

from .. import _native, exc
from .._guards import Trace
from .._host import HostCode
from .._host.host_rewrite import CALL
from .._host.names import bound_by, read_by
from .._host.postpone import questions
from .._host.syntax import PREFIX, at, method_call
from .._tensors import find, replace
from .._trace.root import Generality
from .private import PrivateMemory, allocate, span_of
from .recorder import HostValues, Recorder, unrecorded
from .recording import Allocate, Buffer, Launch, Operator, Recording, Step, View, is_plain, written_by
from .replay import Replay, with_private_generator
from .sandbox import Namespace, Sandbox, Unreachable


class Unrehearsable(exc.InvalidConfig):
    """Host code does not get to its last loop in a rehearsal, though it may in a call."""


class NoLoopReached(exc.InvalidConfig):
    @classmethod
    def of(cls, code: HostCode) -> NoLoopReached:
        return cls(f"`{code.body.co_name}` returns before its first loop with these arguments")


class Finished(BaseException):
    """Leaves host code early, with the value that it returns, if any."""


class Rehearsal(Recorder):
    """Operators run on private memory. With `executables` the launches do too; without, host code is left
    after the last of them, before it reads what none wrote.
    """

    def __init__(
        self,
        name: str,
        memory: PrivateMemory,
        values: HostValues | None = None,
        *,
        generality: Generality = Generality.EXACT,
        traces: Mapping[int, Trace] = {},
        executables: Sequence[_native.Executable] = (),
    ) -> None:
        super().__init__(name, values=values)
        self.memory, self.executables = memory, executables
        self.draws_seeds = bool(executables)
        self.is_faithful = True
        """Whether every statement up to the last loop has run."""
        self.is_complete = True
        """Whether all the others have too."""
        self._generality, self._traces = generality, traces

    def launch(self, root: int, inputs: tuple[Any, ...]) -> None:
        super().launch(root, inputs)
        step = self.launches[-1]
        assert step.code
        if self.executables:
            self._run(step, self.executables[root])
        elif root == step.code.roots - 1:
            raise Finished

    def observe(self, trace: Trace, executable: _native.Executable, inputs: tuple[Any, ...]) -> bool:
        with unrecorded():
            self._run(self.recording.launch(None, 0, inputs, trace), executable)
        return True

    def trace(self, code: HostCode, root: int, inputs: tuple[Any, ...]) -> Trace:
        return self._traces.get(root) or code.trace(root, inputs, self._generality)

    def operate(
        self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[int]
    ) -> Any:
        if overload.is_view or torch.Tag.inplace_view in overload.tags:
            return overload(*args, **kwargs)
        self.memory.before_step(launches=False)
        tensors = list(find(torch.Tensor, [args, kwargs]))
        self.own([self.recording.view(tensors[at]) for at in written if is_plain(tensors[at])])
        originals = {
            id(private): (private, tensor) for tensor in tensors for private in [self.private(tensor)]
        }
        privates = {id(tensor): private for private, tensor in originals.values()}
        args, kwargs = replace(torch.Tensor, (args, kwargs), lambda tensor: privates[id(tensor)])
        operation = with_private_generator(overload, args, kwargs)
        if not operation or not all(map(is_plain, tensors)):
            self.leave_a_trace()
        function, args, kwargs = operation or (overload, args, kwargs)
        return replace(torch.Tensor, function(*args, **kwargs), lambda it: originals.get(id(it), (it, it))[1])

    def leave_a_trace(self) -> None:
        """Is called before an operator whose effects cannot be kept private, which a sandbox leaves out."""
        if any(isinstance(frame.f_globals, Namespace) for frame in _frames()):
            raise Unreachable

    def own(self, views: Sequence[View]) -> None:
        for view in views:
            if (buffer := self.recording.buffers[view.buffer]).is_given:
                self.memory.own(buffer.storage, span_of(view))

    def private(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor as this rehearsal has left it."""
        if not is_plain(tensor):
            return tensor
        storage, view = tensor.untyped_storage(), self.recording.view(tensor)
        is_copied = self.memory.find(storage, span_of(view))[0] is not storage
        return self.memory.tensor(storage, view) if is_copied else tensor

    def _run(self, step: Launch, executable: _native.Executable) -> None:
        with unrecorded():
            self.own(written_by(step))
            alone = Recording(self.recording.name)
            alone.steps.append(alone.launch(None, 0, step.inputs, step.trace))
            replay = Replay(alone, self.memory, step.trace.device or torch.device("cpu"))
            replay.run(_native.Replay(replay.program, [executable]))


class Unkept(Rehearsal):
    """For long work that is never replayed. It keeps no steps, and so no temporaries alive."""

    def add(self, step: Step) -> None:
        if isinstance(step, (Allocate, Operator)):
            for view in [step.view] if isinstance(step, Allocate) else step.made.values():
                self.recording.buffers[view.buffer] = Buffer(allocate(0, torch.device("cpu")), is_given=False)


def _frames() -> list[FrameType]:
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append(frame)
    return frames


class Scene:
    """Host code at one of its statements, with its variables."""

    def __init__(self, code: HostCode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """It is at its first statement."""
        self.code, self.args, self.kwargs = code, args, kwargs
        self._variables: dict[str, Any] | None = None
        self._position = 0
        self._inputs: dict[int, tuple[Any, ...]] = {}
        self._compiled: dict[int, CodeType] = {}

    @classmethod
    def of(cls, code: HostCode, values: Sequence[Any]) -> Scene:
        """For the parameters' values in order."""
        return cls(code, *code.as_call(values))

    def catch_up(self, inputs: Mapping[int, tuple[Any, ...]]) -> Scene:
        """Moves to where the running call asks for a tuned number, or else launches with `inputs`. Nothing
        but launches stands between two root loops, so it then goes back to the first.
        """
        frame = next(frame for frame in _frames() if frame.f_code is self.code.body)
        self._variables, self._inputs = dict(frame.f_locals), dict(inputs)
        for position, statement in enumerate(self.code.statements):
            self._position = position
            for kind, node in questions(statement, CALL):
                is_here = not inputs and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
                if kind == "launch" or is_here:
                    return self
        raise AssertionError("host code launches")

    @property
    def is_launching(self) -> bool:
        return bool(self._inputs)

    def rehearse(self, rehearsal: Rehearsal) -> None:
        if torch._C._are_functorch_transforms_active():
            raise Unrehearsable("host code runs inside a transform of torch.func")

        def host(call: Any, *_args: Any, **_kwargs: Any) -> None:
            with contextlib.closing(Sandbox()) as sandbox:
                self._run(rehearsal, call, sandbox)

        with rehearsal.running(self.code), unrecorded(), contextlib.suppress(Finished):
            self.code.with_ranks(host)(rehearsal, *self.args, **self.kwargs)

    def _run(self, rehearsal: Rehearsal, call: Any, sandbox: Sandbox) -> None:
        try:
            namespace = self._namespace(sandbox)
        except RuntimeError as error:
            raise Unrehearsable(f"the variables of host code cannot be copied: {error}") from error
        asked = namespace[CALL] = _Asked(rehearsal)
        for position in range(self._position, len(self.code.statements)):
            statement, root = self.code.statements[position], len(rehearsal.launches)
            launches = any(kind == "launch" for kind, _ in questions(statement, CALL))
            if launches and root in self._inputs:
                rehearsal.launch(root, self._inputs[root])
                continue
            try:
                with sandbox, unrecorded(rehearsal):
                    exec(self._compile(position), namespace)
            except Finished as returned:
                if root < self.code.roots:
                    early = NoLoopReached.of(self.code)
                    raise (early if rehearsal.is_faithful else Unrehearsable(early.cause)) from None
                rehearsal.recording.result = returned.args[0]
                return
            except (Exception, Unreachable) as error:
                rehearsal.is_complete = False
                if root < self.code.roots:
                    _require_harmless(error, statement, launches, rehearsal)
                    rehearsal.is_faithful = False
                elif list(find(torch.Tensor, [*map(namespace.get, read_by([statement]))])):
                    return  # It may have written a tensor that the rest reads.
                namespace.forget(bound_by([statement]))
                continue
            if launches:
                self._launch(rehearsal, call, sandbox, asked.inputs)

    def _launch(self, rehearsal: Rehearsal, call: Any, sandbox: Sandbox, inputs: tuple[Any, ...]) -> None:
        inputs = sandbox.restore(inputs)
        rehearsal.is_faithful &= sandbox.is_restored_exactly
        try:
            call.launch(len(rehearsal.launches), inputs)
        except exc.Base as error:
            if self.is_launching and rehearsal.is_faithful:
                raise
            # It may come of the copies. If not, the real run will raise it.
            raise Unrehearsable(error.cause, error.remedy, error.location) from error

    def _namespace(self, sandbox: Sandbox) -> Namespace:
        function, variables = self.code.function, self._variables
        if variables is None:
            bound = inspect.signature(function).bind(None, *self.args, **self.kwargs)
            bound.apply_defaults()
            variables = dict(bound.arguments)
            for name, cell in zip(self.code.body.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # It is empty.
                    variables[name] = cell.cell_contents
        namespace = sandbox.namespace(function.__globals__)
        for name, value in variables.items():
            is_helper = name.startswith(PREFIX) and name in self.code.body.co_freevars
            namespace[name] = value if is_helper else sandbox.copy(value)
        return namespace

    def _compile(self, position: int) -> CodeType:
        if position not in self._compiled:
            statement = self.code.statements[position]
            # Copying a tree takes longer than compiling it, and few statements change.
            if any(f"visit_{type(node).__name__}" in vars(_AsModule) for node in ast.walk(statement)):
                statement = _AsModule().visit(copy.deepcopy(statement))
            module = ast.Module([statement], [])
            flags = __future__.annotations.compiler_flag
            self._compiled[position] = compile(module, self.code.body.co_filename, "exec", flags, True)
        return self._compiled[position]


def _require_harmless(
    error: BaseException, statement: ast.stmt, launches: bool, rehearsal: Rehearsal
) -> None:
    """Raises unless the rehearsal can go on without the statement."""
    if rehearsal.is_faithful and isinstance(error, exc.Base) and questions(statement, CALL):
        raise error
    if launches or _is_deliberate(error):
        raise Unrehearsable(f"the host code of `{rehearsal.recording.name}` raises {error!r}") from error


def _is_deliberate(error: BaseException) -> bool:
    """Whether it comes from a `raise` or an `assert` in the sandbox, as when host code refuses a size."""
    last = error.__traceback__
    assert last, "it has been raised"
    while last.tb_next:
        last = last.tb_next
    is_raise = last.tb_frame.f_code.co_code[last.tb_lasti] == opcode.opmap["RAISE_VARARGS"]
    return is_raise and isinstance(last.tb_frame.f_globals, Namespace)


class _Asked:
    """The `call` of statements in a sandbox."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self.block_size, self.tunable = rehearsal.block_size, rehearsal.tunable
        self.inputs: tuple[Any, ...] = ()

    def launch(self, _root: int, inputs: tuple[Any, ...]) -> None:
        self.inputs = inputs

    def finish(self, result: object = None) -> None:
        raise Finished(result)


class _AsModule(ast.NodeTransformer):
    """Makes a statement of host code one of a module, whose globals are the function's variables."""

    def __init__(self) -> None:
        self._depth = 0

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        values = [node.value] if node.value else []
        return node if self._depth else at(ast.Expr(method_call(CALL, "finish", *values)), node)

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.AST:
        return at(ast.Global(node.names), node) if self._depth < 2 else node
