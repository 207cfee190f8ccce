import base64
import contextlib
import gc
import io
import json
import shutil
import sys
import time
import weakref

import numpy as np
import pytest
from PIL import Image

from tests.serving_kit import (
    Client,
    ask,
    b64,
    drawn_run,
    encoded,
    instances,
    picture,
    server_thread,
)
from tests.tiny_models import BatchNormNet
from towers import UserError
from towers.cli.main import main
from towers.exporting.export import export_run
from towers.serving.files import for_the_graph
from towers.serving.protocol import Query, format_answer
from towers.serving.refusal import Refusal
from towers.serving.watching import Watcher

pytest.importorskip("uvicorn")

MODEL = "/v1/models/BatchNormNet"
PREDICT = f"{MODEL}:predict"
IMAGES = [picture(seed, (8, 8)) for seed in range(2)]
FILES = [encoded(image) for image in IMAGES]
JPEG = encoded(picture(), "JPEG")
PIXELS = np.array(IMAGES).tolist()


def test_every_form_of_a_request_gets_the_same_answer(url):
    status, answer = ask(url, PREDICT, instances(*FILES))
    rows = answer["predictions"]
    assert status == 200
    assert rows[0]["probabilities"] != rows[1]["probabilities"]
    for row in rows:
        assert row["classes"] == np.argmax(row["probabilities"])
        assert row["labels"] == ("red", "green", "blue")[row["classes"]]

    wrapped = [{"b64": base64.encodebytes(file).decode()} for file in FILES]
    for body in (
        {"instances": wrapped, "signature_name": "serving_default"},
        {"instances": [{"b64": b64(file)["b64"].rstrip("=")} for file in FILES]},
        instances(encoded(IMAGES[0], "TIFF"), encoded(IMAGES[1], "WEBP", lossless=True)),
        {"instances": PIXELS, "signature_name": "tensor"},
        {"instances": [{"image": image} for image in PIXELS], "signature_name": "tensor"},
    ):
        assert ask(url, f"{MODEL}/versions/1:predict", body) == (200, answer)
    columns = {"outputs": {name: [row[name] for row in rows] for name in rows[0]}}
    for inputs in (wrapped, {"image_bytes": wrapped}):
        assert ask(url, PREDICT, {"inputs": inputs}) == (200, columns)


@pytest.mark.parametrize("dtype", ["uint16", "int32", "float32"])
def test_a_deep_tiff_reaches_the_graph_with_its_own_values(dtype):
    values = np.arange(2000, 2064).reshape(8, 8).astype(dtype)
    png = for_the_graph("file", encoded(Image.fromarray(values), "TIFF"), False)
    assert np.array_equal(np.array(Image.open(io.BytesIO(png))), values)
    with pytest.raises(Refusal, match="fractions"):
        for_the_graph("file", encoded(Image.fromarray(np.float32(values / 7)), "TIFF"), False)


def test_a_lone_output_loses_its_name_and_bytes_are_in_base64():
    assert format_answer({"y": np.array([1.5, np.nan])}, True) == '{"predictions":[1.5,NaN]}'
    answer = format_answer({"png_bytes": np.array([b"\xff\0"], object)}, False)
    assert json.loads(answer) == {"outputs": [b64(b"\xff\0")]}


def test_status_and_metadata(url):
    available = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    for path in (MODEL, f"{MODEL}/versions/1"):
        assert ask(url, path) == (200, {"model_version_status": [{"version": "1", **available}]})
        metadata = ask(url, f"{path}/metadata")[1]
        assert metadata["model_spec"] == {
            "name": "BatchNormNet",
            "signature_name": "",
            "version": "1",
        }
        default = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]
        assert default["method_name"] == "tensorflow/serving/predict"
        assert default["inputs"]["image_bytes"]["dtype"] == "DT_STRING"
        assert default["outputs"]["probabilities"]["tensor_shape"] == {
            "dim": [{"size": "-1", "name": ""}, {"size": "3", "name": ""}],
            "unknown_rank": False,
        }


def tensor(value):
    return {"signature_name": "tensor", "instances": [value]}


REFUSALS = {
    "not JSON": (400, b"\xff{"),
    "recursion": (400, b"[" * 50_000),
    "JSON object": (400, [1]),
    "either": (400, {"instances": [1], "inputs": [1]}),
    "at least one": (400, {"instances": []}),
    "must be a list": (400, {"inputs": b64(FILES[0])}),
    "Did you mean 'tensor'": (400, {"signature_name": "tensors", "instances": [1]}),
    "takes the inputs ['image_bytes']": (400, {"instances": [{"image": 1}]}),
    "in base64": (400, {"instances": [{"b64": "a?"}]}),
    "image_bytes[0] must be": (400, {"instances": [None]}),
    "image_bytes[1]: not an image": (400, instances(FILES[0], b"text")),
    "URL-safe base64": (400, {"instances": [{"b64": base64.urlsafe_b64encode(FILES[0]).decode()}]}),
    "pages": (400, instances(encoded(IMAGES[0], "TIFF", save_all=True, append_images=[picture()]))),
    "image_bytes[0]: the image is truncated": (400, instances(FILES[0][:-60])),
    "[0]: the image is truncated": (400, instances(JPEG[:-99])),
    "[1]: the image is truncated or damaged": (400, instances(JPEG, JPEG[:-99] + JPEG[-2:])),
    "[0]: the image is truncated or damaged": (
        400,
        instances(FILES[0][:-99] + bytes(87) + FILES[0][-12:]),
    ),
    "cannot be decoded: the BMP file is cut": (400, instances(encoded(picture(), "BMP")[:-99])),
    "shape [8, 8, 3], not [8, 3]": (400, tensor(PIXELS[0][0])),
    "shape [8, 8, 3], not [2]": (400, tensor([[1], [1, 2]])),
    "other values": (400, tensor(np.full((8, 8, 3), "1").tolist())),
    "from 0 to 255": (400, tensor(np.full((8, 8, 3), 256).tolist())),
    "whole numbers": (400, tensor(np.full((8, 8, 3), 0.5).tolist())),
    "--max_instances": (413, instances(*FILES, *FILES)),
    "--max_pixels": (413, instances(encoded(picture().resize((101, 100))))),
    "--max_request_pixels": (413, instances(*[encoded(IMAGES[0].resize((90, 90)))] * 2)),
    "image_bytes[1] cannot be decoded": (
        400,
        instances(FILES[0], encoded(picture(), "BMP")[:-99], FILES[1]),
    ),
    "--max_body_mb": (413, b" " * 100_001),
    "limit of 0.1 MB": (413, [b" " * 60_000] * 2),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_bad_request_is_told_why(url, words):
    status, body = REFUSALS[words]
    is_chunked = words == "limit of 0.1 MB"
    found, answer = ask(url, PREDICT, iter(body) if is_chunked else body)
    assert (found, list(answer)) == (status, ["error"])
    assert words in answer["error"]
    assert len(answer["error"]) < 250


def test_no_request_waits_for_the_garbage_collector(url):
    bodies = [instances(*FILES), *(body for status, body in REFUSALS.values() if status == 400)]
    with contextlib.closing(Client(url)) as client, contextlib.ExitStack() as stack:
        client.send(PREDICT, bodies[0])
        gc.collect()
        stack.callback(gc.garbage.clear)
        stack.callback(gc.set_debug, 0)
        gc.set_debug(gc.DEBUG_SAVEALL)
        statuses = {client.send(PREDICT, body)[0] for body in [*bodies, bodies[0]]}
        gc.collect()
        assert statuses == {200, 400}
        assert [each for each in gc.garbage if isinstance(each, BaseException | Query)] == []


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/models/other:predict", b"", 404, "has 'BatchNormNet'"),
        ("/v1/models/other", None, 404, "has 'BatchNormNet'"),
        (f"{MODEL}/versions/2:predict", b"", 404, "Version 2"),
        (f"{MODEL}/versions/2", None, 404, "Version 2"),
        (f"{MODEL}:classify", b"", 405, PREDICT),
        (PREDICT, None, 405, "POST"),
        ("/predict", b"", 404, PREDICT),
    ],
)
def test_a_wrong_path_is_told_the_right_one(url, path, body, status, words):
    found, answer = ask(url, path, body)
    assert found == status
    assert words in answer["error"]


@pytest.mark.parametrize("name", ["saved_model.pb", "variables/variables.data-00000-of-00001"])
def test_a_half_copied_version_is_called_so(exports, tmp_path, name, capfd):
    file = shutil.copytree(exports / "1", tmp_path / "1") / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert main(["serve", f"--export_dir={tmp_path}"]) == 2
    assert "Its files are incomplete or damaged" in capfd.readouterr().err


def test_versions_come_break_and_go(exports, tmp_path):
    shutil.copytree(exports / "1", tmp_path / "9")
    watcher = Watcher(tmp_path)
    first = weakref.ref(watcher.current.model)

    shutil.copytree(exports / "1", tmp_path / "10", ignore=shutil.ignore_patterns("*.pb"))
    manifest = shutil.copytree(exports / "1", tmp_path / "11") / "assets.extra/towergrad.json"
    manifest.write_text('{"format_version": 99}')
    watcher.refresh()
    assert (watcher.current.number, list(watcher.errors)) == (9, [11, 10])
    assert "Upgrade towergrad" in watcher.errors[11]
    assert "incomplete or damaged" in watcher.errors[10]
    assert watcher.current.model is first()

    shutil.copy(exports / "1/saved_model.pb", tmp_path / "10")  # A slow copy ends.
    watcher.refresh()
    assert (watcher.current.number, list(watcher.errors)) == (10, [11])
    assert first() is None

    shutil.rmtree(tmp_path / "10")
    watcher.refresh()
    assert watcher.current.number == 9
    shutil.rmtree(tmp_path / "9")
    watcher.refresh()
    assert watcher.current.number == 9
    with pytest.raises(UserError, match="towers export"):
        Watcher(tmp_path)


def test_mistakes_at_the_start(exports, url, capfd, monkeypatch):
    def error(*flags):
        assert main(["serve", f"--export_dir={exports}", *flags]) == 2
        return capfd.readouterr().err

    assert "Give another --port" in error(f"--port={url.rpartition(':')[2]}")
    assert "max_batch must be at least 1" in error("--max_batch=0")
    assert f"--export_dir {exports}\n" in error(f"--export_dir={exports}/1")
    assert "goes into URLs" in error("--name=a/b")
    monkeypatch.delitem(sys.modules, "towers.serving.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install ".[serve]"' in error()


@pytest.mark.slow
def test_a_kept_connection_outlasts_a_pause(exports):
    with server_thread(exports, name="kept") as url, contextlib.closing(Client(url)) as client:
        first = client.send("/v1/models/kept")
        time.sleep(6)
        assert client.send("/v1/models/kept") == first and first[0] == 200


@pytest.mark.slow
def test_a_short_soak(exports, tmp_path):
    from benchmarks.serving_soak import soak

    export_run(drawn_run(tmp_path / "run", BatchNormNet, seed=1), str(tmp_path / "next"))
    versions = [shutil.copytree(exports / "1", tmp_path / "served/1"), tmp_path / "next/1"]
    with server_thread(tmp_path / "served", name="soak", poll_seconds=0.05) as url:
        result = soak(url, versions, lambda: versions[1].rename(tmp_path / "served/2"), 200, 16)
    kinds = {"answered by version 1", "answered by version 2", "refused clearly"}
    assert set(result["outcomes"]) == kinds
