"""What the server tells of its work: metrics, the version, and the log of verdicts."""

import contextlib
import gzip
import hashlib
import json

import pytest
from PIL import Image

import towers
from tests import inspection_kit as kit
from tests.region_kit import BRIGHT, DIM, GREY, Patches, dataset, picture
from tests.serving_kit import Client, encoded, instances, server_thread, wait_until

parser = pytest.importorskip("prometheus_client.parser")
SIZE, PREDICT = (64, 96), "/v1/models/line:predict"
GOOD, BAD, DARK = (
    encoded(Image.fromarray(image))
    for image in (picture(SIZE), picture(SIZE, (8, 8, 6, 8, BRIGHT)), 0 * picture(SIZE))
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("line")
    towers.export(kit.trained(Patches, folder / "run", dataset(SIZE)), folder / "v", pixel_size=0.5)
    return folder


def post(url, path, body, **headers):
    with contextlib.closing(Client(url)) as client:
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        client.connection.request("GET" if body is None else "POST", path, body, named)
        return (response := client.connection.getresponse()), response.read()


def metrics(url):
    families = parser.text_string_to_metric_families(post(url, "/metrics", None)[1].decode())
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, *(v for _, v in sorted(s.labels.items()))): s.value for s in samples}


def test_metrics_count_requests_verdicts_and_scores_beside_those_of_validation(folder):
    with server_thread(folder / "v", name="line") as url:
        post(url, PREDICT, instances(GOOD, GOOD, BAD, DARK))
        post(url, PREDICT, b"{")
        found = metrics(url)
    expected = {
        ("towers_requests_total", "200", "1"): 1,
        ("towers_requests_total", "400", "1"): 1,
        ("towers_request_seconds_count", "1"): 2,
        ("towers_verdicts_total", "good", "1"): 2,
        ("towers_verdicts_total", "defective", "1"): 1,
        ("towers_verdicts_total", "unusable", "1"): 1,
        ("towers_score_sum", "good", "1"): 2 * GREY / 255,
        ("towers_score_bucket", "0.1", "good", "1"): 2,
        ("towers_validation_score_bucket", "0.05", "good", "1"): 0,
        ("towers_validation_score_bucket", "0.1", "good", "1"): 1,
        ("towers_validation_score_sum", "defective", "1"): (DIM + BRIGHT) / 255,
        ("towers_model_version",): 1,
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert [n for key, n in found.items() if key[0] == "towers_unusable_frames_total"] == [1]


def test_an_exports_own_threshold_divides_the_validation_scores(folder, tmp_path):
    scores = towers.export(folder / "run", tmp_path, threshold=(DIM + BRIGHT) / 2 / 255)
    assert scores["validation_scores"]["defective"] == pytest.approx([BRIGHT / 255])
    assert max(scores["validation_scores"]["good"]) == pytest.approx(DIM / 255)


def test_the_log_has_a_line_an_image_and_follows_a_file_that_is_rotated(folder, tmp_path):
    with server_thread(folder / "v", name="line", verdict_log=str(log := tmp_path / "log")) as url:
        post(url, PREDICT, instances(BAD, DARK), X_Request_Id="part 7%s")
        log.rename(tmp_path / "old")
        post(url, PREDICT, instances(GOOD))
        last = log.read_text()
        log.unlink()
        log.mkdir()  # So that it cannot be written.
        assert post(url, PREDICT, instances(GOOD))[0].status == 200
    bad, dark = map(json.loads, (tmp_path / "old").read_text().splitlines())
    assert (bad["request_id"], bad["version"], bad["verdict"]) == ("part 7%s", 1, True)
    assert bad["sha256"] == hashlib.sha256(BAD).hexdigest() and "mask" not in bad
    assert [(one["kind"], one["area_mm2"]) for one in bad["regions"]] == [("bright", 12)]
    assert (dark["index"], dark["usable"]) == (1, False) and "dark" in dark["unusable_cause"]
    assert json.loads(last)["verdict"] is False
    with (
        pytest.raises(towers.UserError, match="Cannot write"),
        server_thread(folder / "v", verdict_log=str(tmp_path)),
    ):
        pass


def test_gzip_is_taken_within_the_limit_and_the_mask_can_be_left_out(folder):
    body = json.dumps(instances(BAD)).encode()
    with server_thread(folder / "v", name="line", max_body_mb=0.01) as url:
        plain = post(url, PREDICT, body)[1]
        assert post(url, PREDICT, gzip.compress(body), Content_Encoding="gzip")[1] == plain
        for sent, encoding, status in [
            (gzip.compress(body + b" " * 10**6), "gzip", 413),
            (gzip.compress(body)[:-9], "gzip", 400),
            (body, "br", 415),
        ]:
            assert post(url, PREDICT, sent, Content_Encoding=encoding)[0].status == status
        [whole] = json.loads(plain)["predictions"]
        [short] = json.loads(post(url, f"{PREDICT}?mask=false", body)[1])["predictions"]
        assert whole.pop("mask") and short == whole
        assert post(url, f"{PREDICT}?mask=perhaps", body)[0].status == 400


def test_every_answer_names_the_version(folder, tmp_path):
    (tmp_path / "1").symlink_to(folder / "v/1")
    with server_thread(tmp_path, name="line", poll_seconds=0.05) as url:
        asked = [(PREDICT, instances(GOOD)), (PREDICT, b"{"), ("/about", None), ("/nowhere", None)]
        assert {post(url, *each)[0].headers["Model-Version"] for each in asked} == {"1"}
        (tmp_path / "2").symlink_to(folder / "v/1")
        wait_until(lambda: post(url, *asked[0])[0].headers["Model-Version"] == "2")
        assert metrics(url)["towers_verdicts_total", "good", "2"] == 1
