"""Starts the server: loads and warms up a version, and only then listens."""

from __future__ import annotations

import contextlib
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from towers.errors import UserError, needing_extra
from towers.exporting.versions import local_folder
from towers.internals.allocator import keep_freed_memory
from towers.serving.batching import Batcher
from towers.serving.options import Options
from towers.serving.verdict_log import VerdictLog
from towers.serving.watching import Watcher

with needing_extra("serve", "towers serve"):
    import uvicorn

    from towers.serving.app import create_app
    from towers.serving.connections import IDLE_SECONDS, timed_protocol


@dataclass(frozen=True)
class Server:
    url: str
    name: str
    version: int  # At the start.
    _uvicorn: uvicorn.Server
    _listener: socket.socket

    def run(self) -> None:
        """Until `stop`, SIGINT or SIGTERM. Requests under way get `shutdown_seconds` to end."""
        self._uvicorn.run([self._listener])

    def stop(self) -> None:
        self._uvicorn.should_exit = True


@contextlib.contextmanager
def open_server(export_dir: str, options: Options) -> Iterator[Server]:
    if options.name is not None and not re.fullmatch(r"\w[\w.-]*", options.name):
        raise UserError(f"--name {options.name!r} goes into URLs. Use letters, digits, _ . and -.")
    keep_freed_memory()
    watcher = Watcher(local_folder(export_dir), options.runtime)
    name, path = options.name or watcher.current.manifest.model, options.verdict_log
    with (
        _listen(options.host, options.port) as listener,
        contextlib.closing(Batcher(options.max_batch)) as batcher,
        watcher.polling(options.poll_seconds),
        contextlib.closing(VerdictLog(path)) if path else contextlib.nullcontext() as verdict_log,
    ):
        app = create_app(name, watcher, batcher, verdict_log, options)
        config = uvicorn.Config(
            app,
            log_level="warning",
            lifespan="off",
            http=timed_protocol(options),
            ws="none",
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=options.shutdown_seconds,
        )
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        yield Server(url, name, watcher.current.number, uvicorn.Server(config), listener)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise UserError(
            f"Cannot listen on {host}, port {port}: {reason}. Give another --port or --host."
        ) from None
    # Connections inherit this. Without it, each answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
