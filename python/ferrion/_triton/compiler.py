"""Compiles a printed module with Triton. Run as a program, it is a worker of the runtime's `workers.rs`.

It imports nothing of Ferrion's, so that a worker starts without PyTorch.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import linecache
import re
import socket
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

_IDLE_SECONDS = 60
_TENSOR_MEMORY_COLUMNS = 512
_SWIZZLE_BYTES = (0, 32, 64, 128)


class Module(NamedTuple):
    function: Any
    signature: list[tuple[str, int]]
    """Each parameter's type, and a power of two that divides it."""
    options: dict[str, Any]

    @classmethod
    def load(cls, source: str, entry: str) -> Module:
        # Triton reads a function's text back from its file.
        file = f"<ferrion {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        names: dict[str, Any] = {"__name__": "ferrion_generated"}
        exec(compile(source, file, "exec", dont_inherit=True), names)
        return cls(names[entry], names[f"{entry}_signature"], names[f"{entry}_options"])

    def compile(self, target: str) -> Any:
        """`target` has the arguments of a `GPUTarget`, as JSON."""
        import triton
        from triton.backends.compiler import GPUTarget

        types = dict(zip(self.function.arg_names, (name for name, _ in self.signature), strict=True))
        facts = {(at,): [["tt.divisibility", by]] for at, (_, by) in enumerate(self.signature) if by > 1}
        source = triton.compiler.ASTSource(self.function, types, attrs=facts)
        return triton.compile(source, GPUTarget(*json.loads(target)), self.options)


class Refusal(Exception):
    """Its arguments are the kind, the cause and the remedy of an error."""


@contextlib.contextmanager
def _without_tritons_cache() -> Iterator[None]:
    """Ferrion has a cache of its own. Triton's key hashes all its files, which takes a second."""
    from triton import knobs
    from triton.runtime import cache

    no_key = mock.patch.object(cache, "triton_key", str)
    with tempfile.TemporaryDirectory() as directory, knobs.cache.scope(), no_key:
        knobs.cache.dir = directory
        yield


def _build(source: str, entry: str, target: str, is_for_triton: bool) -> bytes:
    from triton import knobs

    module, log = Module.load(source, entry), io.StringIO()
    knobs.nvidia.dump_ptxas_log = True
    with (
        contextlib.nullcontext() if is_for_triton else _without_tritons_cache(),
        contextlib.redirect_stdout(log),
    ):
        kernel = module.compile(target)
    facts = kernel.metadata._asdict()
    if (columns := facts.get("tmem_size") or 0) > _TENSOR_MEMORY_COLUMNS:
        cause = f"the dots need {columns} columns of tensor memory, and the GPU has {_TENSOR_MEMORY_COLUMNS}"
        raise Refusal("InvalidConfig", cause, "Choose smaller block sizes.")
    if facts.get("global_scratch_size") or facts.get("profile_scratch_size"):
        remedy = "Make no tensor descriptor in Triton code, and turn Triton's profiler off."
        raise Refusal("Unsupported", "Triton wants scratch memory for this kernel", remedy)
    boxes = [(it["block_size"], _SWIZZLE_BYTES[it["swizzle"]]) for it in facts.get("tensordesc_meta") or ()]
    # A descriptor is a tensor map, sizes and strides. What follows those has changed between releases.
    own = len(module.signature) + sum(2 * len(sides) for sides, _ in boxes)
    declared = re.search(r"\.entry \w+\(([^)]*)\)", kernel.asm.get("ptx", ""))
    header = {
        "bytes": len(kernel.kernel),
        "threads": facts["num_warps"] * facts["target"].warp_size,
        "shared_bytes": facts["shared"],
        "hidden_parameters": declared[1].count(".param") - own if declared else 0,
        "boxes": boxes,
        "log": log.getvalue() + _as_ptxas_says(kernel.asm.get("amdgcn", "")),
    }
    return json.dumps(header).encode() + b"\n" + bytes(kernel.kernel)


def _as_ptxas_says(assembly: str) -> str:
    """The registers and the spills that AMD's assembly states."""
    found = re.search(r"\.vgpr_count: +(\d+)\s+\.vgpr_spill_count: +(\d+)", assembly)
    return f"Used {found[1]} registers, {4 * int(found[2])} bytes spill stores" if found else ""


def _explained(error: BaseException) -> tuple[str, ...]:
    if isinstance(error, Refusal):
        return error.args
    if isinstance(error, ImportError):
        return "MissingDependency", f"Triton cannot be imported: {error}", "Install it again."
    if type(error).__name__ in (
        "CompilationError",
        "CompileTimeAssertionFailure",
        "UnsupportedLanguageConstruct",
    ):
        while error.__cause__ and hasattr(error.__cause__, "src"):
            error = error.__cause__
        return (
            "InternalError",
            f"Triton refused the code {error}",
            "This is a bug in Ferrion; please report it.",
        )
    cause = f"Triton could not compile the kernel under this config: {type(error).__name__}: {error!s:.600}"
    return "InvalidConfig", cause, "Choose other block sizes."


def _serve() -> None:
    pipe = socket.socket(fileno=0)
    pipe.settimeout(_IDLE_SECONDS)
    with contextlib.suppress(OSError):
        for request in pipe.makefile("rb"):
            try:
                answer = _build(*json.loads(request))
            except Exception as error:
                failure = dict(zip(("kind", "cause", "remedy"), _explained(error), strict=True))
                answer = json.dumps(failure).encode() + b"\n"
            pipe.sendall(answer)


if __name__ == "__main__":
    _serve()
