"""Receives a request's body, within the limits on its size and its time."""

from __future__ import annotations

import asyncio
import gzip
import io
import zlib

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request

from towers.serving.options import Options
from towers.serving.refusal import Refusal


async def body_of(request: Request, options: Options) -> bytes:
    megabytes, seconds = options.max_body_mb, options.max_body_seconds
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding not in ("identity", "gzip", "x-gzip"):
        raise Refusal(415, f"The Content-Encoding {encoding!r:.40} is unknown. Send gzip, or none.")
    _check(int(request.headers.get("content-length", 0)), megabytes)
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                body += chunk
                _check(len(body), megabytes)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(
            408,
            f"The body did not arrive within --max_body_seconds, which is {seconds:g}.",
            f"it took over {seconds:g} seconds to send. Try again, or use a smaller file.",
        ) from None
    if encoding == "identity":
        return bytes(body)
    return await run_in_threadpool(_unpacked, bytes(body), megabytes)


def _unpacked(body: bytes, megabytes: float) -> bytes:
    try:
        with gzip.open(io.BytesIO(body)) as file:
            unpacked = file.read(int(megabytes * 1e6) + 1)
    except (OSError, EOFError, zlib.error):
        raise Refusal(400, "The body is not whole gzip, as its Content-Encoding says.") from None
    _check(len(unpacked), megabytes)
    return unpacked


def _check(size: int, megabytes: float) -> None:
    if size > megabytes * 1e6:
        raise Refusal(
            413,
            f"The body is past the limit of {megabytes:g} MB. Send fewer or smaller images, or "
            "raise --max_body_mb.",
        )
