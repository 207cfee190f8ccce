"""A real S3 server on loopback, moto's, whose writes can be made to fail."""

import contextlib
import logging
import os
import threading
from unittest import mock

import numpy as np
from fsspec import get_filesystem_class
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

from towers.data.io import storage
from towers.data.io.images import encode_png

BUCKET = "s3://plant"


class Server:
    """`fault(method, path)` may answer "before" or "after": when that request is to fail."""

    def __init__(self):
        self.fault, self._app = lambda method, path: None, create_backend_app("s3")
        self.writes, self.reads = 0, []  # Each read with its path and the bytes that it gave.
        self.http = make_server("127.0.0.1", 0, self._answer, threaded=True)
        # Nothing may look for real keys, or reach any other address.
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.http.port}",
            "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{self.http.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def _answer(self, request, start_response):
        self.writes += request["REQUEST_METHOD"] not in ("GET", "HEAD")
        when = self.fault(request["REQUEST_METHOD"], request["PATH_INFO"])
        if not when and request["REQUEST_METHOD"] in ("GET", "HEAD"):
            body = b"".join(self._app(request, start_response))
            self.reads.append((request["PATH_INFO"], len(body)))
            return [body]
        if not when:
            return self._app(request, start_response)
        if when == "after":
            list(self._app(request, lambda *_: None))
        start_response("403 Forbidden", [("Content-Type", "application/xml")])
        return [b"<Error><Code>AccessDenied</Code><Message>An injected fault</Message></Error>"]


@contextlib.contextmanager
def bucket():
    """Within the block, this process reaches BUCKET. Others need the server's `variables`."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server()
    threading.Thread(target=server.http.serve_forever, daemon=True).start()
    try:
        with mock.patch.dict(os.environ, server.variables):
            with contextlib.suppress(FileNotFoundError):  # A process's servers share their store.
                storage.file_system(BUCKET).rm(BUCKET, recursive=True)
            storage.file_system(BUCKET).mkdir(BUCKET)
            yield server
    finally:
        get_filesystem_class("s3").clear_instance_cache()
        server.http.shutdown()


def put_pictures(folder, count=24):
    """Three classes, each of one colour."""

    rng = np.random.default_rng(0)
    for index in range(count):
        image = rng.integers(0, 160, (8, 8, 3)) + 60 * np.eye(3, dtype=int)[index % 3]
        name = ("red", "grün [1]", "blue")[index % 3]
        storage.make_folder(f"{folder}/{name}")
        storage.write_bytes(f"{folder}/{name}/{index}.png", encode_png(image.astype("uint8")))
