"""Gives every wait for a client a deadline. Uvicorn has one only for silence after an answer."""

from __future__ import annotations

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from towers.serving.options import Options

# Of a kept connection. Uvicorn's 5 can pass while a new version loads, and proxies wait for 60.
IDLE_SECONDS = 75


def timed_protocol(options: Options) -> type[asyncio.Protocol]:
    class Timed(_Connection):
        seconds = {  # noqa: RUF012
            "header": options.max_header_seconds,
            "refused body": options.max_body_seconds,
            "next request": IDLE_SECONDS,
        }

    return Timed


class _Connection(H11Protocol):
    seconds: dict[str, float]
    _wait: object = None
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time(self._awaited())

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time(self._awaited())

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._time(self._awaited())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._time(None)

    def _awaited(self) -> str | None:
        if self not in self.connections or (self.cycle and not self.cycle.response_complete):
            return None  # The app times the body of a request that it has yet to answer.
        if self.conn.their_state is h11.SEND_BODY:
            return "refused body"
        return "header" if not self.cycle or self.conn.trailing_data[0] else "next request"

    def _time(self, awaited: str | None) -> None:
        """More bytes of the same thing buy no more time, or a trickle would never end."""
        if (wait := (awaited, self.cycle)) == self._wait:
            return
        self._wait = wait
        if self._deadline:
            self._deadline.cancel()
        if awaited:  # Not `close`, which waits for a client that may never read.
            self._deadline = self.loop.call_later(self.seconds[awaited], self.transport.abort)
