"""Runs without training, servers on loopback and a client, for tests and benchmarks of exports."""

import base64
import contextlib
import http.client
import io
import json
import math
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from PIL import Image

from towers.config.resolution import given_layers, new_job
from towers.config.settings import format_settings
from towers.data.geometry.resizing import resize_image
from towers.engine.graph import TowerGraph
from towers.runs.checkpoints import Metadata, StageRecord
from towers.serving.options import Options

PATIENCE = 300  # Seconds. Only a hang takes this long.


def drawn_run(model_dir, model, data=None, calibration=(), seed=0, **settings):
    """A run of the last stage whose weights are all random, so that every layer plays a part."""
    settings |= {"model_dir": model_dir, "device": "cpu"}
    job, dataset = new_job(model, given_layers(model, None, settings), data)
    stage, rng = job.running_stages()[-1], np.random.default_rng(seed)

    def draw(name, shape):
        if len(shape) > 1:
            return rng.normal(0, (2 / math.prod(shape[:-1])) ** 0.5, shape)
        is_scale = name.endswith(("gamma", "variance", "std"))
        low, high = (0.4, 0.8) if is_scale else (-0.1, 0.1)
        return rng.uniform(low, high, shape) + 0.5 * name.endswith("variance")

    specs = TowerGraph(job.plan(stage), training=False).variables.specs
    state = {name: draw(name, spec.shape).astype("float32") for name, spec in specs.items()}
    record = StageRecord(1, 1, calibration=dict(calibration))
    with job.folder.locked():
        text = format_settings(job.settings, job.model.options, job.stages.values())
        job.folder.describe(job.facts, text, job.folder.seen_with(dataset, None))
        job.folder.keep_roi(job.roi)
        records = {each.name: record for each in job.running_stages()}
        job.folder.checkpoints.save(Metadata(1, stage.name, records), state, keep=2)
    return job.folder.path


def picture(seed=0, size=(41, 29)):
    rng = np.random.default_rng(seed)
    patches = resize_image(rng.integers(0, 240, (3, 3, 3), np.uint8), size)
    return Image.fromarray(patches + rng.integers(0, 16, patches.shape, np.uint8))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def b64(content):
    return {"b64": base64.b64encode(content).decode()}


def instances(*files):
    return {"instances": [{"image_bytes": b64(file)} for file in files]}


class Client:
    """One connection, which is kept open between requests."""

    def __init__(self, url):
        self.url = url
        self.connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE)

    def send(self, path, body=None):
        """The status and the answer's bytes. With a body it is a POST."""
        body = json.dumps(body).encode() if isinstance(body, dict | list) else body
        self.connection.request("GET" if body is None else "POST", path, body)
        response = self.connection.getresponse()
        return response.status, response.read()

    def close(self):
        self.connection.close()


def ask(url, path, body=None):
    with contextlib.closing(Client(url)) as client:
        status, answer = client.send(path, body)
    return status, json.loads(answer)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def server_thread(export_dir, **options):
    """Gives its URL."""
    from towers.serving.server import open_server

    with open_server(str(export_dir), Options(port=0, **options)) as server:
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield server.url
        finally:
            server.stop()
            thread.join()


@contextlib.contextmanager
def server_process(export_dir, *flags):
    """The real command. Gives its URL and its process."""
    command = [sys.executable, "-m", "towers", "serve", f"--export_dir={export_dir}", "--port=0"]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        process = subprocess.Popen([*command, *flags], stderr=log)
        try:
            messages = Path(log.name).read_text
            wait_until(lambda: "Ready" in messages() or process.poll() is not None)
            assert process.poll() is None, messages()
            yield re.search(r"http://[\d.:]+", messages())[0], process
        finally:
            process.terminate()
            process.wait()
