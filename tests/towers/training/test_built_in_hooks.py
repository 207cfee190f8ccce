import json

import cv2
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from towers.training.hook import Step
from towers.training.hooks.metrics_log import MetricsLog
from towers.training.hooks.progress_bar import ProgressBar
from towers.training.hooks.tensorboard import TensorBoard


def step(number, loss=0.5, **fields):
    usual = {"stage": "seg", "last_step": 3, "learning_rate": 0.1, "gradient_norm": 2.0}
    return Step(step=number, losses={"loss": loss}, skipped=np.isnan(loss), **usual, **fields)


def test_the_log_has_a_line_a_split_and_null_for_nan(tmp_path):
    log = MetricsLog(str(tmp_path / "log"), 0)
    log(step(1, np.nan, validation={"accuracy": 0.75, "source": "text"}, attempt=2))
    log.flush()
    head = {"stage": "seg", "attempt": 2, "step": 1}
    assert [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()] == [
        head | {"split": "train", "loss": None, "learning_rate": 0.1, "gradient_norm": 2.0},
        head | {"split": "val", "accuracy": 0.75},
    ]
    assert log.lines == 2


@pytest.mark.parametrize(("saved", "kept"), [(0, b""), (1, b"1\n"), (5, b"1\n2\n")])
def test_the_log_drops_lines_past_the_checkpoint_and_a_torn_one(tmp_path, saved, kept):
    (tmp_path / "log").write_bytes(b"1\n2\n{\xc3")
    assert MetricsLog(str(tmp_path / "log"), saved).lines == kept.count(b"\n")
    assert (tmp_path / "log").read_bytes() == kept


def test_tensorboard_reads_the_scalars_and_pictures(tmp_path):
    red = np.full((4, 6, 3), (255, 0, 0), np.uint8)
    board = TensorBoard(str(tmp_path), first_step=1)
    board(step(1, validation={"accuracy": 0.75}, pictures=[red]))
    board.flush()
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [events.Scalars(tag)[0].value for tag in ("train/loss", "val/accuracy")] == [0.5, 0.75]
    png = np.frombuffer(events.Images("image_truth_prediction/0")[0].encoded_image_string, np.uint8)
    np.testing.assert_array_equal(cv2.imdecode(png, cv2.IMREAD_COLOR_RGB), red)


def test_progress_off_a_terminal_prints_the_mean_loss_of_applied_steps(capsys):
    progress = ProgressBar("seg", range(3), batch_size=4, key_metric="accuracy")
    for done in (step(1, 1.0), step(2, np.nan), step(3, 2.0, validation={"accuracy": 0.75})):
        progress(done)
    speed, validation = capsys.readouterr().err.splitlines()
    assert speed.startswith("seg 3/3: mean loss 1.5 since step 0, ")
    assert validation == "seg 3/3: validation accuracy 0.75"
