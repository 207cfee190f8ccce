import base64
import json
import re
import resource
import sys
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests import inspection_kit as kit
from tests.browser_kit import fits_its_width, phone_page
from tests.line_kit import DarkSpots, write_parts
from towers import UserError
from towers.api import evaluate, train
from towers.cli.main import main
from towers.data.io.writing import write_whole
from towers.reporting.history import training_curves
from towers.reporting.labels import to_score
from towers.reporting.page import render
from towers.tasks.defect.review import review_defects
from towers.tasks.review import Confusion, Review

MARKUP = '<b onclick="x">裂纹 & $a$</b>'
# At the stored threshold, 0.321, the peak 77 is missed and 179 is a false alarm.
TEST = kit.source([255, 77, 179, 26, 1], [1, 1, 0, 0, 0], ["sure", MARKUP, "glare", "dim", "dark"])
DATA = kit.dataset(test=TEST, class_names=("dark", MARKUP), notes=("Not comparable <here>.",))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(html)
        self.text = " ".join(" ".join(self.words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words.append(data)

    def picture(self, description):
        (source,) = (values["src"] for _, values in self.tags if values.get("alt") == description)
        return cv2.imdecode(np.frombuffer(base64.b64decode(source.split(",")[1]), np.uint8), 1)


def report_on(run, data=DATA, **settings):
    return Page(Path(evaluate(run, data, report=True, **settings)["report"]).read_text("utf-8"))


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    return kit.trained(kit.Spots, tmp_path_factory.mktemp("spots"), DATA)


@pytest.fixture(scope="module")
def page(spots):
    return report_on(spots)


def test_the_page_has_the_figures_the_charts_and_the_notes(page):
    for words in (
        "Missed defects 1 of 2",
        "False alarms 1 of 3",
        "Threshold 0.321 an estimate for the fewest errors",
        "Average precision 0.833",
        "good 2 66.7% 1 33.3% defective 1 50.0% 1 50.0%",
        "picked on this split as in papers: 0 missed, 1 falsely flagged.",
        "Not comparable <here>.",
        "Loss in stage train",
        "Validation: average_precision",
    ):
        assert words in page.text
    assert [tag for tag, _ in page.tags].count("svg") == 4


def test_the_worst_cases_come_first_with_their_own_pictures(page):
    assert f"passed. {MARKUP} missed score 0.302 image true mask heat map False alarms" in page.text
    assert "flagged. glare false alarm score 0.702 image true mask heat map Closest" in page.text
    assert re.search("to a miss .* sure score 1.000 .* to a false alarm .* dim score", page.text)
    assert page.picture("image of glare")[1, 1] == pytest.approx([179] * 3, abs=6)
    blue, _, red = page.picture("heat map of glare")[1, 1].astype(int)
    assert red - blue > 60 and np.ptp(page.picture("true mask of glare")[1, 1]) < 6


def test_the_page_stands_alone_and_names_make_no_markup(page):
    for tag, values in page.tags:
        assert tag not in ("script", "link") and "onclick" not in values
        links = [values[name] for name in ("src", "href", "xlink:href") if name in values]
        assert all(link.startswith(("data:", "#")) for link in links)
    ids = [values["id"] for _, values in page.tags if "id" in values]
    assert len(ids) == len(set(ids))


@pytest.mark.slow
def test_a_phone_shows_every_figure_whole_and_the_keyboard_enlarges_a_picture(spots, tmp_path):
    path = Path(evaluate(spots, DATA, report=tmp_path)["report"])
    with phone_page() as browser:
        browser.goto(path.as_uri())
        table = browser.locator("table.figures")
        assert fits_its_width(browser) and table.bounding_box()["height"] < 2500
        assert table.evaluate("(t) => t.parentNode.scrollWidth <= t.parentNode.clientWidth")
        image = browser.locator("img").first
        small = image.bounding_box()
        browser.keyboard.press("Tab")
        browser.keyboard.press("Enter")
        assert image.bounding_box()["width"] > 3 * small["width"]
        browser.keyboard.press("Enter")
        assert image.bounding_box()["width"] == small["width"]
        shown, buttons = browser.locator("css=:popover-open"), browser.locator("button")
        for close in (lambda: browser.keyboard.press("Escape"), buttons.nth(1).click):
            buttons.first.click()
            buttons.nth(1).press("Enter")  # The next takes its place.
            titles = shown.evaluate_all(
                "all => all.map(e => getComputedStyle(e, '::before').content)"
            )
            assert len(titles) == 1 and titles[0].startswith('"true mask of <b')
            close()
            assert shown.count() == 0


def test_every_error_is_named(spots):
    names = [f"part-{n}." for n in range(30)]
    page = report_on(spots, kit.dataset(test=kit.source(range(11, 41), [1] * 30, names)))
    assert all(name in page.text for name in names) and "And 6 more" in page.text
    assert [tag for tag, _ in page.tags].count("img") == 3 * 24


def test_a_full_disk_leaves_the_earlier_report_and_nothing_else(tmp_path):
    path, limits = tmp_path / "report.html", resource.getrlimit(resource.RLIMIT_FSIZE)
    write_whole(str(path), b"earlier")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*report.html: "):
            write_whole(str(path), bytes(2**23))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"


def test_a_split_without_defects_still_has_a_report(spots):
    text = report_on(spots, kit.dataset(test=kit.source([1, 9], [0, 0]))).text
    assert "Missed defects undefined" in text and "False alarms 0 of 2" in text


@pytest.mark.parametrize(
    "model, words",
    [
        (kit.Shades, f"Mistakes 2 of 5.*glare wrong dark, taken for {re.escape(MARKUP)}"),
        (kit.Regions, f"Pixel accuracy 0.900.*{re.escape(MARKUP)} 0.333.*dark 544.*predicted mask"),
        (kit.Gauge, "Worst samples.* sure loss 1 glare loss 0.702"),
    ],
)
def test_every_task_has_a_report(model, words, tmp_path):
    page = report_on(kit.trained(model, tmp_path, DATA))
    assert re.search(words, page.text) and "img" in dict(page.tags)


def test_a_report_replaces_only_an_earlier_report(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--model", "tests.tiny_models:BatchNormNet", "--stage", "body"]) == 0
    Path("mine.html").write_text("<html>")
    assert main(["evaluate", "--report", "mine.html"]) == 2
    assert Path("mine.html").read_text() == "<html>"
    capfd.readouterr()
    assert main(["evaluate", "--report", "--json"]) == 0
    path = Path(json.loads(capfd.readouterr().out)["report"])
    assert main(["evaluate", "--report", "--split", "all"]) == 0
    assert "Training or validation saw" in path.read_text("utf-8")


def test_a_missing_extra_names_its_install_command(spots, monkeypatch):
    monkeypatch.delitem(sys.modules, "towers.reporting.page", raising=False)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(UserError, match=r'jinja2.*pip install ".\[report\]"'):
        evaluate(spots, DATA, report=True)


def test_curves_leave_out_earlier_attempts_nan_and_a_torn_line():
    entries = [(1, 1, 9), (2, 1, 3), (2, 2, None), (2, 3, 1)]
    log = "".join(
        json.dumps({"stage": "a", "split": "train", "attempt": attempt, "step": step, "loss": loss})
        + "\n"
        for attempt, step, loss in entries
    )
    (chart,) = training_curves(log.encode() + b'{"stage', {"a": 2}, "accuracy")
    assert np.array(chart.lines["training"]).tolist() == [[1, 3], [3, 1]]


def test_a_large_matrix_becomes_its_commonest_errors():
    counts = 50 * np.eye(200, dtype=int)
    counts[3, 7], counts[150, 2] = 4, 9
    chart = Confusion("Confusion", "", names=[f"c{n}" for n in range(200)], counts=counts)
    figures = dict.fromkeys(("data", "split", "samples", "stage", "step", "model_dir", "notes"))
    html = render(
        model="", figures=figures, review=Review(charts=[chart]), history=[], names=[], panels={}
    )
    assert "count c150 c2 9 c3 c7 4 All figures" in Page(html).text


def test_a_threshold_by_hand_is_called_so_and_has_enough_digits_to_see_the_side(spots):
    page = report_on(spots, DATA, threshold=77 / 255 + 2e-5)
    assert "threshold by hand" in page.text and "stored" not in page.text
    assert "0.30198" in page.text and "score 0.30196" in page.text


def test_the_curve_never_reaches_the_defects_that_min_area_drops():
    records = {
        "label": np.array([0, 1, 1, 1]),
        "score": np.array([0.1, 0.7, 0.8, 0.9]),
        "regions": np.array([[1], [1], [1], [0]]),
        "has_mask": np.ones(4),
    }
    figures = {"threshold": 0.5, "threshold_source": "default", "min_area": 9, "mask_iou": None}
    review = review_defects(
        records, figures | {"misses": 1, "false_alarms": 0, "average_precision": 1}
    )
    assert review.charts[0].lines[""][0].max() == 2 / 3
    assert review.charts[0].points == {"stored threshold": (2 / 3, 1)}
    assert review.galleries[0].cases[0].caption == "score 0.900, no region of min_area"


def test_it_names_the_training_pictures_whose_label_looks_wrong(tmp_path):
    parts, run = write_parts(tmp_path / "parts/train"), tmp_path / "run"
    write_parts(tmp_path / "parts/val", 20, first=50)
    write_parts(tmp_path / "new", 8, first=100)
    (parts / "defect/4.png").rename(parts / "good/4.png")
    (parts / "masks/4.png").unlink()
    (parts / "good/5.png").rename(parts / "defect/5.png")
    train(DarkSpots, parts.parent, model_dir=run)
    text = report_on(run, tmp_path / "new").text.partition("Training labels to check")[2]
    assert sorted(re.findall(r"train/\S+ doubtful labelled \w+", " ".join(text.split()))) == [
        "train/defect/5.png doubtful labelled defective",
        "train/good/4.png doubtful labelled good",
    ]
    parts.parent.rename(tmp_path / "moved")
    assert "The training labels were not checked" in report_on(run, tmp_path / "new").text


def test_it_says_where_the_rest_of_a_part_contradicts_a_label(tmp_path):
    write_parts(tmp_path, 100)
    rows = ["image,label,group,split"]
    for n in range(100):
        is_defect, split = n % 4 == 0, "train" if n < 80 else "val"
        name, group = f"{'defect' if is_defect else 'good'}/{n}.png", f"{n % 4}-{n // 12}{split}"
        rows.append(f"{name},{int(is_defect != (n == 5))},{group},{split}")
    (tmp_path / "list.csv").write_text("\n".join(rows))
    train(DarkSpots, tmp_path / "list.csv", model_dir=tmp_path / "run")
    text = report_on(tmp_path / "run", write_parts(tmp_path / "new", 8, first=100)).text
    listed = " ".join(text.partition("Training labels to check")[2].split())
    assert "good/5.png doubtful labelled defective, unlike the rest of its group" in listed
    assert listed.count("doubtful labelled") == 1


def test_a_sample_of_many_labels_has_whole_parts_and_some_of_every_lot():
    parts = [f"part{n % 1000}" for n in range(3000)]
    assert set(Counter(parts[row] for row in to_score(parts)).values()) == {3}
    assert len(to_score(parts)) == 999 and sorted(to_score(parts[:1000])) == list(range(1000))
    lots = ["a"] * 3000 + ["b"] * 3000
    assert Counter(lots[row] for row in to_score(lots)) == {"a": 500, "b": 500}
