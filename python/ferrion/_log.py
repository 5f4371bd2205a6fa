"""The logger `ferrion`, which carries the messages of both Python and Rust."""

from __future__ import annotations

import logging
import sys

logger = logging.getLogger("ferrion")


class _StandardError(logging.Handler):
    """Shows a message unless the program's own logging puts it on the console."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(each, "stream", None) for each in (*logger.handlers, *logging.root.handlers)]
        if sys.stderr and sys.stderr not in streams and sys.stdout not in streams:
            try:
                print(f"ferrion: {self.format(record)}", file=sys.stderr, flush=True)
            except (OSError, ValueError):
                self.handleError(record)


logger.addHandler(_StandardError())
if not logger.level:
    logger.setLevel(logging.INFO)
