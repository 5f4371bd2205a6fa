"""import-linter holds the package's floors. This holds the rule that it cannot see."""

import ast
from pathlib import Path

import ferrion

PACKAGE = Path(ferrion.__file__).parent
FOREIGN = {"_base", "_version", "_make", "_attributes", "_schema"}
"""Members of tensors, named tuples, syntax nodes and overloads, whose names happen to be ours too."""


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree):
    """The names of its functions and classes, and of the variables and attributes that it assigns."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
            yield node.attr


def is_own(attribute):
    return ast.unparse(attribute.value) in ("self", "cls", "super()")


def used_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_own(node):
            if not ast.unparse(node).startswith(("torch.", "aten.", "_thread.")):
                yield node.lineno, node.attr
        elif isinstance(node, ast.ImportFrom) and node.level:
            yield from ((node.lineno, each.name) for each in node.names)


def test_no_module_uses_the_private_members_of_another():
    trees = {path: ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
    defined = {path: set(filter(is_private, defined_in(tree))) for path, tree in trees.items()}
    modules = {path.stem for path in PACKAGE.rglob("*")}
    private = set().union(*defined.values()) - modules - FOREIGN
    uses = [
        f"{path.relative_to(PACKAGE)}:{line}: {name}"
        for path, tree in trees.items()
        for line, name in used_in(tree)
        if name in private - defined[path]
    ]
    assert uses == []
