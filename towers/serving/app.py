"""The routes, and the limits that keep a request from costing more than its share."""

from __future__ import annotations

import asyncio
import contextlib
import traceback
import urllib.parse
from collections.abc import Awaitable, Iterator
from importlib import resources

import tensorflow as tf
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from towers.errors import UserError
from towers.exporting.saved_model import IMAGE_BYTES, Arrays, reason_of
from towers.serving import protocol
from towers.serving.batching import Batcher, Run
from towers.serving.bodies import body_of
from towers.serving.files import preview
from towers.serving.metrics import VERSION_HEADER, Metrics
from towers.serving.options import Options
from towers.serving.protocol import MASKS
from towers.serving.refusal import Refusal
from towers.serving.verdict_log import VerdictLog
from towers.serving.watching import Version, Watcher


def create_app(
    name: str, watcher: Watcher, batcher: Batcher, log: VerdictLog | None, options: Options
) -> ASGIApp:
    api = _Api(name, watcher, batcher, metrics := Metrics(watcher), log, options)
    routes = [Route("/", api.page), Route("/about", api.about), Route("/metrics", api.metrics)]
    routes.append(Route("/preview", api.preview, methods=["POST"]))
    # The longer paths come first, and "predict" before the status, whose {name} would take it.
    for model in ("/v1/models/{name}/versions/{version:int}", "/v1/models/{name}"):
        routes += [
            Route(f"{model}:predict", api.predict, methods=["POST"]),
            Route(f"{model}/metadata", api.metadata),
            Route(model, api.status),
        ]
    errors = (Refusal, UserError, HTTPException, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, api.error))
    return metrics.around(app)


class _Api:
    def __init__(
        self,
        name: str,
        watcher: Watcher,
        batcher: Batcher,
        metrics: Metrics,
        log: VerdictLog | None,
        options: Options,
    ) -> None:
        self._metrics, self._log = metrics, log
        self._name, self._watcher, self._batcher, self._options = name, watcher, batcher, options
        self._page = resources.files(__package__).joinpath("page.html").read_bytes()
        self._admitted = 0  # Only the event loop's thread touches it.

    async def page(self, request: Request) -> Response:
        return HTMLResponse(self._page)

    async def about(self, request: Request) -> Response:
        version = self._watcher.current
        facts = {
            "name": self._name,
            "version": version.number,
            "max_body_mb": self._options.max_body_mb,
        }
        return JSONResponse(facts | version.manifest.as_json())

    async def status(self, request: Request) -> Response:
        states = self._watcher.errors | {self._watcher.current.number: ""}
        if (wanted := request.path_params.get("version")) not in states:
            self._version(request)
        self._check_name(request)
        listed = [protocol.version_status(n, e) for n, e in states.items() if wanted in (None, n)]
        return JSONResponse({"model_version_status": listed})

    async def metadata(self, request: Request) -> Response:
        version = self._version(request)
        signatures = version.model.signatures
        return JSONResponse(protocol.model_metadata(self._name, version.number, signatures))

    async def metrics(self, request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._metrics.registry), headers={"Content-Type": kind})

    async def preview(self, request: Request) -> Response:
        limit, stored_white = self._options.max_pixels, self._watcher.current.manifest.stored_white
        with self._admission():
            file = await body_of(request, self._options)
            picture, size = await run_in_threadpool(preview, file, limit, stored_white)
        return Response(picture, 200, {"Picture-Size": "{}x{}".format(*size)}, "image/png")

    async def predict(self, request: Request) -> Response:
        model = (version := self._version(request)).model
        with self._admission():
            body, stored_white = (
                await body_of(request, self._options),
                version.manifest.stored_white,
            )
            query = await run_in_threadpool(
                protocol.parse_query, body, model.signatures, self._options, stored_white
            )
            wanted = request.query_params.get("mask", "true")
            left_out = (
                () if protocol.wants_masks(wanted, model.signatures[query.signature]) else MASKS
            )
            try:
                outputs = await self._compute(model.run, query.signature, query.inputs)
            except tf.errors.InvalidArgumentError as error:
                raise await self._blame(model.run, query, reason_of(error)) from None
            self._metrics.count(version, outputs)
            if self._log:
                request_id = request.headers.get("x-request-id")
                await run_in_threadpool(self._log.add, version, request_id, query.files, outputs)
            outputs = {name: rows for name, rows in outputs.items() if name not in left_out}
            text = await run_in_threadpool(protocol.format_answer, outputs, query.in_rows)
        return Response(text, 200, {VERSION_HEADER: str(version.number)}, "application/json")

    @contextlib.contextmanager
    def _admission(self) -> Iterator[None]:
        """Before the body is read, so that the limit bounds memory too."""
        if self._admitted >= self._options.max_queue:
            raise Refusal(
                503,
                f"The server is busy with {self._admitted} requests, which is its --max_queue. "
                "Try again in a moment.",
            )
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    def _compute(self, run: Run, signature: str, inputs: Arrays) -> Awaitable[Arrays]:
        """Await it at once. A variable that held it would be in a cycle with its error."""
        return asyncio.wrap_future(self._batcher.submit(run, signature, inputs))

    async def _blame(self, run: Run, query: protocol.Query, reason: str) -> Exception:
        """TensorFlow does not say which file it could not decode, so each is tried alone."""
        files = query.inputs.get(IMAGE_BYTES)
        if files is None:
            return UserError(f"The model cannot take these values: {reason}.")
        index = 0
        while index < len(files) - 1:
            row = {name: values[index : index + 1] for name, values in query.inputs.items()}
            try:
                await self._compute(run, query.signature, row)
            except tf.errors.InvalidArgumentError as error:
                reason = reason_of(error)
                break
            index += 1
        return Refusal(
            400,
            f"{IMAGE_BYTES}[{index}] cannot be decoded: {reason}. Send whole files.",
            "the image is damaged, or is not stored as the model expects, such as with another "
            "number of bits. Save it again, in the form of the training images.",
        )

    async def error(self, request: Request, error: Exception) -> Response:
        # A thread pool's frame may hold the future that holds this error. Such a cycle would keep
        # the whole request until a full collection, which is rare beside TensorFlow's many objects.
        traceback.clear_frames(error.__traceback__)
        headers = {}
        if isinstance(error, HTTPException):
            status, headers = error.status_code, dict(error.headers or {})
            message = (
                f"There is no route {request.method} {request.url.path}. For predictions, POST "
                f"to /v1/models/{self._name}:predict."
            )
        elif isinstance(error, Refusal | UserError):
            status, message = getattr(error, "status", 400), str(error)
        else:
            status, message = 500, f"The server failed with {type(error).__name__}; see its log."
        if status == 503:
            headers["Retry-After"] = "1"
        if isinstance(error, Refusal) and error.cause:  # The protocol's body has no place for it.
            headers["Plain-Cause"] = urllib.parse.quote(error.cause)
        return JSONResponse({"error": message}, status, headers)

    def _check_name(self, request: Request) -> None:
        if request.url.path.endswith(":predict") and request.method != "POST":
            raise HTTPException(405, headers={"Allow": "POST"})
        if (name := request.path_params["name"]) != self._name:
            raise Refusal(404, f"There is no model {name!r}. This server has {self._name!r}.")

    def _version(self, request: Request) -> Version:
        self._check_name(request)
        version = self._watcher.current
        if (wanted := request.path_params.get("version")) not in (None, version.number):
            raise Refusal(404, f"Version {wanted} is not being served; {version.number} is.")
        return version
