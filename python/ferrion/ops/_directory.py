"""Kernel directories in BackendBench's layout: a folder for each overload, holding its candidates."""

from __future__ import annotations

import builtins
import importlib.util
import json
import keyword
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .. import compat, exc
from ._names import canonical, folder_of, is_problem, name_of_folder, overload_of

_CHOICE_VERSION = 1


def entry_point(name: str) -> str:
    return f"{folder_of(name)}_kernel_impl"


def attempt_file(root: Path, name: str, attempt: int) -> Path:
    return root / folder_of(name) / f"{folder_of(name)}_implementation_v{attempt}.py"


def problem_file(root: Path, name: str) -> Path:
    return root / name / f"{name}_problem.py"


def add_problems(root: Path, paths: Iterable[Path]) -> list[str]:
    """Copies KernelBench's files, or all in a folder, each to a folder of its own. Gives their names."""
    names = []
    for path in paths:
        for file in sorted(path.glob("*.py")) if path.is_dir() else [path]:
            names.append(re.sub(r"\W+|__+", "_", file.stem))
            source, target = file.read_bytes(), problem_file(root, names[-1])
            if target.exists() and target.read_bytes() != source:
                raise exc.InvalidOperatorFile(
                    f"{target} is not the same as {file}.", "Use another directory."
                )
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(source)
    return names


def _choice_file(folder: Path) -> Path:
    return folder / f"{folder.name}_choice.json"


def choose(file: Path) -> None:
    _choice_file(file.parent).write_text(json.dumps({"version": _CHOICE_VERSION, "file": file.name}) + "\n")


def _chosen(folder: Path) -> Path | None:
    """The recorded choice, or else the first candidate in string order, which is BackendBench's rule."""
    prefix = f"{folder.name}_implementation"
    names = sorted(name for name in os.listdir(folder) if name.startswith(prefix) and name.endswith(".py"))
    record = _choice_file(folder)
    if not record.exists():
        return folder / names[0] if names else None
    try:
        choice = json.loads(record.read_bytes())
        if choice["version"] == _CHOICE_VERSION and choice["file"] in names:
            return folder / str(choice["file"])
    except (ValueError, KeyError, TypeError):
        pass
    raise exc.InvalidOperatorFile(f"{record} names no candidate of its folder.", "Correct it or delete it.")


def candidates(root: str | os.PathLike[str]) -> dict[str, Path]:
    """The file that serves each overload or problem."""
    if not os.path.isdir(root):
        remedy = "Give a kernel directory; `ferrion ops init` makes one."
        raise exc.InvalidOperatorFile(f"{root} is not a directory.", remedy)
    found: dict[str, Path] = {}
    for folder in sorted(Path(root).iterdir()):
        if folder.is_dir() and (file := _chosen(folder)):
            is_module = problem_file(Path(root), folder.name).exists()
            name = folder.name if is_module else name_of_folder(folder.name) or canonical(folder.name)
            if found.setdefault(name, file) != file:
                raise exc.InvalidOperatorFile(f"{found[name]} and {file} both serve {name}.", "Remove one.")
    return found


def _import(name: str, *arguments: Any, **keywords: Any) -> Any:
    """A candidate's own `import`, which serves the alias if it asks for `helion`."""
    if name.partition(".")[0] == "helion" and "helion" not in sys.modules:
        compat.install()
    return __import__(name, *arguments, **keywords)


def load(file: Path) -> Callable[..., Any]:
    """Runs a candidate for an overload, and gives its entry point."""
    return members(file, f"{file.parent.name}_kernel_impl")[0]


def members(file: Path, *names: str) -> list[Callable[..., Any]]:
    """Runs the file, and gives these of its functions and classes."""
    spec = importlib.util.spec_from_file_location(f"ferrion_operator_{file.stem}", file)
    assert spec is not None, "the name ends in .py"
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    # Cached bytecode is matched by size and second, which two quick attempts can share.
    exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    if missing := [name for name in names if not callable(getattr(module, name, None))]:
        raise exc.InvalidOperatorFile(f"{file} defines no function {missing[0]}.")
    return [getattr(module, name) for name in names]


def signature(name: str) -> str:
    """The entry point's `def` line."""
    parameters: list[str] = []
    for argument in overload_of(name)._schema.arguments:
        if argument.kwarg_only and "*" not in parameters:
            parameters.append("*")
        parameter = argument.name + "_" * keyword.iskeyword(argument.name)
        parameters.append(
            parameter + (f"={argument.default_value!r}" if argument.has_default_value() else "")
        )
    return f"def {entry_point(name)}({', '.join(parameters)}):"


def initialise(root: Path, names: Iterable[str]) -> None:
    """Gives each folder a template. Existing files stay as they are."""
    for name in names:
        folder = root / folder_of(name)
        folder.mkdir(parents=True, exist_ok=True)
        template = folder / f"{folder.name}_template.py"
        if not template.exists():
            template.write_text(
                f"# Save this as {attempt_file(root, name, 1).name} to make it a candidate.\n"
                f"# {overload_of(name)._schema}\n\n"
                "import ferrion\nimport ferrion.language as hl\nimport ferrion.ops\nimport torch\n\n\n"
                f"{signature(name)}\n"
                '    raise ferrion.ops.Declined("no kernel serves these inputs")\n'
            )


def builtin_source(name: str) -> bytes:
    return f'import ferrion.ops\n\n{entry_point(name)} = ferrion.ops.builtin("{name}")\n'.encode()


def export(root: Path, files: dict[str, Path | None]) -> None:
    """Writes a directory in which each file is its folder's only candidate. `None` is the built-in kernel."""
    if root.exists() and any(root.iterdir()):
        raise exc.InvalidOperatorFile(f"{root} is not empty.", "Export to a new directory.")
    for name, file in files.items():
        target = attempt_file(root, name, 1) if file is None else root / file.parent.name / file.name
        target.parent.mkdir(parents=True)
        target.write_bytes(builtin_source(name) if file is None else file.read_bytes())
        if file and is_problem(name):
            problem_file(root, name).write_bytes(problem_file(file.parent.parent, name).read_bytes())
