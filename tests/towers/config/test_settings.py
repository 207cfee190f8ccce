import pytest

from towers import Stage, UserError
from towers.config.resolution import given_layers, new_job
from towers.config.settings import Settings, format_settings, parse_settings, stage_settings

TEXT = """
model = "tests.tiny_models:BatchNormNet"
seed = 3
learning_rate = 0.5
[set]
width = 2
[stage.head]
learning_rate = 0.25
batch_size = 5
"""


def job_for(tmp_path, **flags):
    (tmp_path / "run.toml").write_text(TEXT)
    flags = {"model_dir": tmp_path / "run", **flags}
    return new_job(None, given_layers(None, tmp_path / "run.toml", flags))[0]


def test_a_stages_table_beats_the_files_top_and_flags_beat_both(tmp_path):
    job = job_for(tmp_path, seed=4, batch_size=9, set={"depth": "2"})
    assert [(s.learning_rate, s.batch_size) for s in job.stages.values()] == [(0.5, 9), (0.25, 9)]
    assert (job.settings.seed, job.model.width, job.model.depth) == (4, 2, 2)


def test_a_flag_applies_only_to_the_stage_being_run(tmp_path):
    stages = job_for(tmp_path, stage="body", epochs=2).stages
    assert [(s.train_steps, s.epochs) for s in stages.values()] == [(None, 2), (8, 10)]


def test_only_the_batch_per_tower_depends_on_the_tower_count(tmp_path):
    assert job_for(tmp_path, num_gpus=4).stages == job_for(tmp_path).stages
    stages = job_for(tmp_path, num_gpus=4, batch_size_per_gpu=3, accumulate=2).stages
    assert [stage.batch_size for stage in stages.values()] == [24, 24]


def test_saved_settings_read_back_as_they_were():
    settings = Settings(image_size="64x32", data_dir="é 图", fold=0, folds_file="f.csv")
    stage = Stage("s", augment="flip,crop", window=None, train_steps=None, learning_rate=1e-7)
    layer = parse_settings(format_settings(settings, {"width": 2}, [stage]).encode(), "saved")
    assert Settings(**layer.run) == settings and layer.options == {"width": 2}
    assert layer.named_stages == {"s": stage_settings(stage)}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_editors_save_them(encoding, newline):
    content = TEXT.replace("\n", newline).encode(encoding)
    assert parse_settings(content, "f") == parse_settings(TEXT.encode(), "f")


@pytest.mark.parametrize(
    "text, words",
    [
        ("sead = 1", "f: Unknown setting 'sead'. Did you mean 'seed'"),
        ("seed = 'x'", "seed must be a whole number"),
        ("seed: 1", "line 1"),
        ("[stage.a]\nseed = 1", "Unknown stage setting 'seed'"),
        ("set = 1", "set must be a table"),
        ("format_version = 99", "format version 99"),
    ],
)
def test_mistakes_are_named(text, words):
    with pytest.raises(UserError, match=words):
        parse_settings(text.encode(), "f")
