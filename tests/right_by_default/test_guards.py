"""Whatever a trace read is guarded or refused, and a stand-in answers as its value would."""

import abc
import collections
import dataclasses
import datetime
import enum
import functools
import math
import os
import random
import runpy
import sys
import time
import types
import typing

import ferrion
import ferrion.compat
import ferrion.language as hl
import numpy as np
import pytest
import torch
from ferrion import _debug, exc
from support import DEVICE, apply, check, ones

kernel = ferrion.kernel(autotune_effort="none")
SCALE = 2.0


@pytest.fixture(autouse=True)
def _interpreted():
    """What is traced does not depend on the back end, and this one compiles nothing."""
    with _debug.engine("interpreter"):
        yield


def follows(function, *changes):
    """The kernel gives what Python gives, before and after each change, and each change matters."""
    run, x = kernel(apply), torch.tensor([-1.001, 2.001], device=DEVICE)
    check(run(x, function), before := function(x))
    for change in changes:
        change()
        check(run(x, function), after := function(x))
        assert not torch.equal(before.float(), after.float())
        before = after


def setting(owner, name, value):
    return lambda: setattr(owner, name, value)


@pytest.fixture
def rescale(monkeypatch):
    return lambda: monkeypatch.setitem(globals(), "SCALE", SCALE + 1)


# Attributes, at any depth


def test_class_attributes():
    class Base:
        activation, shift, dtype, optimiser = torch.relu, None, torch.float32, types.SimpleNamespace(rate=1.0)

    class Options(Base):
        pass

    def function(v):
        v = Options.activation(v).to(Options.dtype) * Options.optimiser.rate * getattr(Options, "gain", 1)
        return v if Options.shift is None else v + Options.shift

    follows(
        function,
        setting(Base, "activation", torch.tanh),
        setting(Base.optimiser, "rate", 0.5),
        setting(Options, "optimiser", types.SimpleNamespace(rate=0.1)),
        setting(Options, "shift", 1.0),
        setting(Base, "gain", 3),
    )
    follows(lambda v: v.to(Options.dtype), setting(Options, "dtype", torch.bfloat16))


def test_absent_attributes():
    class Slotted:
        __slots__ = ("gain",)

    class Plain:
        pass

    def helper():
        pass

    slotted, plain, tensor, module = Slotted(), Plain(), ones(2), torch.nn.Identity()
    owners = slotted, plain, helper, tensor, module
    changes = [setting(each, "gain", 2.0) for each in (slotted, Plain, helper, tensor, module)]
    follows(lambda v: v * math.prod(getattr(each, "gain", 1.0) for each in owners), *changes)


def test_methods_properties_and_super(rescale):
    class Base(abc.ABC):
        @abc.abstractmethod
        def shift(self): ...

        def __call__(self, v):
            return v * SCALE + self.shift()

    class Derived(Base):
        offset = 1.0

        @property
        def bias(self):
            return ones(1) * self.offset

        def shift(self):
            return type(self).offset

        def __call__(self, v):
            return super().__call__(v) + self.bias[0]

    follows(Derived(), rescale, setting(Derived, "offset", 4.0))


def test_objects_that_device_code_makes(rescale):
    @dataclasses.dataclass(frozen=True)
    class Pair:
        value: object
        gains: list = dataclasses.field(default_factory=lambda: [SCALE])

        @classmethod
        def of(cls, value):
            return dataclasses.replace(cls(0), value=value)

        @property
        def scaled(self):
            return self.value * self.gains[0]

    class Named(typing.NamedTuple):
        value: object
        shift: float = 1.0

        def scaled(self):
            return self.value * SCALE + self.shift

    given = Named(3.0)
    follows(lambda v: Pair.of(v).scaled, rescale)
    follows(lambda v: Named(v)._replace(shift=2.0).scaled(), rescale)
    follows(lambda v: v + given.scaled() * isinstance(given, Named), rescale)


def test_enums(rescale):
    class Plain(enum.Enum):
        ONE, TWO = 1, 2

    class Mode(enum.IntEnum):
        KEEP, SCALED = 1, 2

        def apply(self, v):
            return v * SCALE * self if self is Mode.SCALED else v

    options, table = (
        types.SimpleNamespace(plain=Plain.ONE, mode=Mode.KEEP),
        {Mode.KEEP: 0.0, Mode.SCALED: 1.0},
    )
    follows(
        lambda v: options.mode.apply(v) * options.plain.value + table[options.mode],
        setting(options, "plain", Plain.TWO),
        setting(options, "mode", Mode.SCALED),
        rescale,
    )


def test_collections_of_other_kinds():
    class Attributes(dict):
        gain = 1.0

    counts, queue, named = collections.defaultdict(float), collections.deque([1.0]), Attributes()
    layers = torch.nn.ModuleList([torch.nn.Tanh()])

    def function(v):
        for layer in layers:
            v = layer(v)
        return v * named.gain * named.get("rate", 1.0) + counts["calls"] + sum(queue) + ("shift" in named)

    follows(
        function,
        lambda: counts.update(calls=2.0),
        lambda: queue.append(3.0),
        lambda: named.update(rate=2.0),
        lambda: named.update(shift=None),
        setting(named, "gain", 3.0),
        lambda: layers.append(torch.nn.ReLU()),
    )


# Helpers and modules


def test_a_helper_that_is_changed_in_place(monkeypatch):
    def helper(v, gain=2.0, *, shifts=[0.0]):  # noqa: B006
        return v * gain + abs(shifts[0])

    follows(
        helper,
        setting(helper, "__defaults__", (3.0,)),
        lambda: helper.__kwdefaults__["shifts"].insert(0, -1.0),
        lambda: monkeypatch.setitem(globals(), "abs", lambda number: number),
        setting(helper, "__code__", (lambda v, gain=0, *, shifts=0: v - gain).__code__),
    )


def test_modules_imported_in_a_helper(monkeypatch):
    def scaled(v):
        try:
            from run_settings import scale
        except ImportError:
            return v
        return v * scale

    def install(scale):
        module = types.ModuleType("run_settings")
        module.scale = scale
        return lambda: monkeypatch.setitem(sys.modules, "run_settings", module)

    follows(scaled, install(2.0), install(3.0), lambda: setattr(sys.modules["run_settings"], "scale", 4.0))


def test_a_library_that_is_patched(monkeypatch):
    functions = torch.nn.functional
    follows(lambda v: torch.nn.functional.silu(v), lambda: monkeypatch.setattr(functions, "silu", torch.tanh))


@pytest.mark.parametrize(
    "read",
    [
        lambda: float(os.environ.get("KERNEL_GAIN", "1")),
        lambda: float(os.getenv("KERNEL_GAIN") or 1),
        lambda: 1 + ("KERNEL_GAIN" in os.environ),
    ],
)
def test_the_environment(monkeypatch, read):
    follows(lambda v: v * read(), lambda: monkeypatch.setenv("KERNEL_GAIN", "3"))


def test_a_cached_function(rescale):
    @functools.lru_cache
    def gain(power):
        return SCALE**power

    follows(lambda v: v * gain(2), lambda: (rescale(), gain.cache_clear()))


def test_pytorchs_modes():
    with torch.enable_grad():
        follows(lambda v: v * (2 if torch.is_grad_enabled() else 3), lambda: torch.set_grad_enabled(False))
    module = torch.nn.RReLU()
    follows(lambda v: v * (2 if module.training else 3), module.eval)


def draws_from(iterator):
    return lambda: next(iterator)


@pytest.mark.parametrize(
    "read",
    [
        lambda: random.random(),
        lambda: random.randint(0, 1),
        lambda: time.time(),
        lambda: datetime.datetime.now().second,
        lambda: np.random.rand(),
        lambda: len(open(__file__).read()),  # noqa: SIM115
        lambda: globals()["SCALE"],
        lambda: eval("SCALE"),
        np.random.default_rng().random,
        random.Random().random,
    ],
)
def test_what_cannot_be_guarded_is_refused(read):
    with pytest.raises(exc.Untraceable, match=r"(?s)test_guards\.py.*before the loop"):
        kernel(apply)(ones(2), lambda v: v * read())


def test_a_helper_cannot_keep_state():
    def counting(v, calls=[]):  # noqa: B006
        calls.append(None)
        return v * len(calls)

    class Counter:
        calls = 0

        def __call__(self, v):
            self.calls += 1
            return v * self.calls

    def on_the_class(v):
        Counter.calls += 1
        return v

    for function in counting, Counter(), on_the_class:
        with pytest.raises(exc.CannotModifyHostVariableOnDevice):
            kernel(apply)(ones(2), function)


@pytest.mark.parametrize("edit", ["x[t] = 70", "x[t] += 3", "x[t] = -3", "x[t] = 3.0"])
def test_source_edited_after_import(tmp_path, edit):
    text = """import ferrion, ferrion.language as hl
def make():
    @ferrion.kernel
    def fill(x):
        for t in hl.tile(x.size(0)):
            %s
        return x
    return fill
"""
    (path := tmp_path / "factory.py").write_text(text % "x[t] = 3")
    make = runpy.run_path(str(path))["make"]
    path.write_text(text % edit)
    with pytest.raises(exc.SourceUnavailable, match="edited"):
        make()(ones(2))


# Tensors


@pytest.mark.parametrize(
    "negated", [lambda z: z.conj().imag[:, None], lambda z: torch._neg_view(z.imag[:, None])]
)
def test_lazily_negated_tensor(negated):
    @kernel
    def plus_one(x):
        out = torch.empty(x.shape)
        for t in hl.tile(x.size()):
            out[t] = x[t] + 1
        return out

    z = torch.tensor([1j, 2j, 3j], device=DEVICE)
    plus_one(z.imag[:, None])
    with pytest.raises(exc.UnsupportedPythonType, match="resolve_neg"):
        plus_one(negated(z))


@pytest.mark.parametrize(("start", "left"), [(0, 0), (4, 0), (4, 44)])
def test_storage_that_was_freed_or_shrunk(start, left):
    run, x = kernel(apply), ones(12)[start:]
    run(x, torch.neg)
    x.untyped_storage().resize_(left)
    with pytest.raises(exc.IndexOutOfRange, match=r"(?s)freed or shrunk.*x\[t\]"):
        run(x, torch.neg)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs two devices")
def test_tensors_in_an_object_move_to_another_device(native):
    @kernel
    def double(pair):
        out = torch.empty(pair.x.shape)
        for t in hl.tile(pair.x.size(0)):
            out[t] = pair.x[t] * (3 if pair.x[t].is_cuda else 2)
        return out

    for device, want in (DEVICE, 3), ("cpu", 2), (DEVICE, 3):
        check(double(types.SimpleNamespace(x=torch.ones(64, device=device))), [want] * 64)


# Python's questions


class Tagged:
    value = 5


TAGGED = Tagged()


def by_pattern(value):
    match value:
        case True:
            return 1
        case int() | Tagged():
            return 2
    return 3


QUESTIONS = {
    "is True": lambda value: value is True,
    "is not": lambda value: value is not TAGGED,
    "type": lambda value: type(value) in (int, Tagged, torch.nn.Parameter),
    "map": lambda value: next(map(type, [value])) is bool,
    "class": lambda value: len(value.__class__.__name__),
    "isinstance": lambda value: isinstance(value, torch.nn.Parameter | float | Tagged),
    "abstract": lambda value: isinstance(value, collections.abc.Sized),
    "is_tensor": lambda value: torch.is_tensor(value),
    "callable": lambda value: callable(value),
    "hasattr": lambda value: hasattr(value, "value") + 2 * hasattr(value, "sum"),
    "getattr": lambda value: getattr(value, "value", 7),
    "pattern": lambda value: 0 if torch.is_tensor(value) else by_pattern(value),
    "text": lambda value: len(f"{value}") if isinstance(value, int) else 0,
}


@pytest.mark.parametrize("question", QUESTIONS.values(), ids=QUESTIONS)
def test_a_stand_in_answers_as_its_value(question):
    @kernel
    def answer(out, value):
        for i in hl.grid(1):
            out[i] = question(value)
        return out

    for value in True, False, 11, 1.5, ones(2), torch.nn.Parameter(ones(2)), TAGGED, Tagged(), by_pattern:
        check(answer(ones(1), value), [question(value)])


def test_identity_of_tensors():
    @kernel
    def is_same(out, a, b):
        for i in hl.grid(1):
            out[i] = a is b
        return out

    x = ones(2)
    assert [is_same(ones(1), x, other).item() for other in (x, x[:], x)] == [1, 0, 1]


def test_a_modules_hooks():
    module = torch.nn.Sequential(torch.nn.Tanh())
    follows(
        module,
        lambda: module.register_forward_hook(lambda module, inputs, output: output * 2),
        lambda: module[0].register_forward_pre_hook(lambda module, inputs: inputs[0] + 1),
    )
    hook = torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, output: -output)
    with hook, pytest.raises(exc.Untraceable, match="hook"):
        kernel(apply)(ones(2), module)


def test_an_enum_that_holds_a_helper(rescale):
    class Activation(enum.Enum):
        SCALED = functools.partial(lambda v: v * SCALE), "scaled"

    follows(lambda v: Activation.SCALED.value[0](v), rescale)


def test_tensors_are_not_compared_or_looked_up_as_their_stand_ins():
    weight = ones(())
    gains = {weight: 2.0}
    with pytest.raises(exc.Untraceable):
        kernel(apply)(ones(2), lambda v: v * gains.get(weight, 1.0))
    with pytest.raises(exc.HostTensorDirectUsage):
        kernel(apply)(ones(2), lambda v: v * (weight == 1))


@pytest.mark.parametrize("terms", [350, 600])
def test_a_long_sum(tmp_path, terms):
    (path := tmp_path / "long.py").write_text(f"""import ferrion.language as hl
def total(x):
    for t in hl.tile(x.size(0)):
        x[t] = {" + ".join(["x[t]"] * terms)}
    return x
""")
    run = kernel(runpy.run_path(str(path))["total"])
    if terms < 400:
        check(run(ones(2)), [terms] * 2)
    else:
        with pytest.raises(exc.LimitExceeded, match="line 4"):
            run(ones(2))


def test_a_class_that_a_metaclass_registers(rescale):
    registered = []

    class Registering(type):
        def __init__(cls, *_):
            registered.append(cls)

    class Epilogue(metaclass=Registering):
        def apply(self, v):
            return v * SCALE * (sys.version_info >= (3, 10))

    follows(lambda v: Epilogue().apply(v), rescale)
    assert registered == [Epilogue]


def test_text_that_is_made_of_host_values():
    options = types.SimpleNamespace(gains=[1.0], inner=types.SimpleNamespace(mode="a"))
    follows(
        lambda v: v * len(f"{options.gains}{[options.inner]}"),
        lambda: options.gains.insert(0, 0.125),
        setting(options, "gains", [2.0, 2.0]),
        setting(options.inner, "mode", "abc"),
    )
