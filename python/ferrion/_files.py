"""The JSON files that users keep: configs and tables of them."""

from __future__ import annotations

import json
import os
import uuid
from pathlib import Path
from typing import Any

from . import exc


def parse_json(content: bytes | str, name: str) -> Any:
    """Takes UTF-8 or UTF-16, with or without a byte-order mark, and any line ending."""
    try:
        return json.loads(content.lstrip("\ufeff") if isinstance(content, str) else content)
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1].rstrip()
        location = exc.Location(name, error.lineno, error.colno - 1, line)
        raise exc.InvalidConfig(f"this is not JSON: {error.msg}", "Correct it.", location) from None
    except (ValueError, RecursionError) as error:
        raise exc.InvalidConfig(f"{name} is not JSON: {error}", "Save it as UTF-8 text.") from None


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_text(text, encoding="utf-8")
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
