"""Messages to the user. They go to stderr, through the logger named "towers"."""

import logging
import sys

from tqdm import tqdm

log = logging.getLogger("towers")


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


log.addHandler(_AboveProgressBar())
log.setLevel(logging.INFO)
log.propagate = False
