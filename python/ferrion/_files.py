"""The JSON files that users keep: configs and tables of them."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

from . import exc


def parse_json(content: bytes | str, name: str) -> Any:
    """Takes UTF-8 or UTF-16, with or without a byte-order mark, and any line ending."""
    try:
        return json.loads(content.encode() if isinstance(content, str) else content)
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1].rstrip()
        location = exc.Location(name, error.lineno, error.colno - 1, line)
        raise exc.InvalidConfig(f"this is not JSON: {error.msg}", "Correct it.", location) from None
    except (ValueError, RecursionError) as error:
        raise exc.InvalidConfig(f"{name} is not JSON: {error}", "Save it as UTF-8 text.") from None


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A temporary file would be its owner's alone; a plain one in a temporary folder follows the umask.
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        (partial := Path(folder, path.name)).write_text(text, encoding="utf-8")
        partial.replace(path)
