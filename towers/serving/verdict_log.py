"""Appends a line of JSON for each image that the server has judged."""

from __future__ import annotations

import datetime
import hashlib
import json
import logging.handlers
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from towers.data.rows import rows_of
from towers.errors import UserError
from towers.exporting.saved_model import Arrays
from towers.internals.console import log
from towers.serving.watching import Version

_NOT_LISTED = ("region_count", "region_total")


class VerdictLog:
    """The file is opened anew if it is moved away, as by logrotate."""

    def __init__(self, path: str) -> None:
        try:
            self._file = logging.handlers.WatchedFileHandler(os.path.expanduser(path), "a", "utf-8")
        except OSError as error:
            raise UserError(f"Cannot write --verdict_log {path}: {error.strerror}.") from None

    def close(self) -> None:
        self._file.close()

    def add(
        self, version: Version, request_id: str | None, files: Sequence[bytes], outputs: Arrays
    ) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        for index in range(len(next(iter(outputs.values())))):
            line = {
                "time": now,
                "version": version.number,
                "request_id": request_id,
                "index": index,
            }
            line |= {"sha256": hashlib.sha256(files[index]).hexdigest()} if files else {}
            line |= _described(rows_of(outputs, index), version)
            try:
                self._file.handle(logging.makeLogRecord({"msg": json.dumps(line)}))
            except OSError as error:  # The line must not stop for its log.
                log.warning(f"A verdict was not logged: {error}")


def _described(row: Arrays, version: Version) -> dict[str, Any]:
    """Every output of one value, and the regions."""
    line = {name: _as_json(value) for name, value in row.items() if not np.ndim(value)}
    if not (regions := version.manifest.regions):
        return line
    count, causes = line.pop("region_count"), version.manifest.unusable_causes
    fields = [name for name in row if name.startswith("region_") and name not in _NOT_LISTED]
    listed = [
        {n.removeprefix("region_"): _as_json(row[n][i]) for n in fields} for i in range(count)
    ]
    line |= {"unusable_cause": causes[line["unusable_cause"]] or None} if causes else {}
    return line | {"regions": [one | {"kind": regions["kinds"][one["kind"]]} for one in listed]}


def _as_json(value: Any) -> Any:
    value = np.asarray(value, object if isinstance(value, bytes) else None).item()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if isinstance(value, float) and not np.isfinite(value) else value
