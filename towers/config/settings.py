"""A run's settings, as flags, keywords and TOML files give them. Imports no TensorFlow."""

from __future__ import annotations

import codecs
import dataclasses
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tomli_w

from towers.config.descriptions import described, is_description
from towers.config.fields import check_fields, checked, refuse_unknown, setting, settings_of
from towers.data.io.options import Reading
from towers.errors import UserError
from towers.stage import Stage

FORMAT_VERSION = 5  # Of a run's files; see `runs/migrations/`.
MOST_TOWERS = 256  # Each is a copy of the model in the graph.


@dataclass(frozen=True)
class Settings:
    """What holds for a whole run. Each stage's own settings are fields of `Stage`."""

    model: str = setting("segdecnet", "a built-in model, file.py:Name or module:Name")
    data_dir: str | None = setting(None, "a folder or zip; left out, built-in synthetic data")
    unlabelled_dir: str | None = setting(
        None, "a folder or zip of pictures without labels, for a stage that learns from such"
    )
    layout: str | None = setting(None, "of the data: a name, file.py:NAME or auto (the default)")
    encoding: str | None = setting(None, "of lists that are not Unicode, such as cp1250, or auto")
    value_range: tuple[float, float] | None = setting(
        None,
        "LO:HI, the pixel values that become 0 and 1; by default measured above 8 bits",
        is_range=True,
    )
    skip_bad: bool = setting(False, "list missing or unreadable files, and go on without them")
    model_dir: str | None = setting(None, "the run's folder; by default runs/<model>-<data name>")
    stage: str = setting("all", "a stage's name, or all")
    seed: int = setting(0, "of weights, order and augmentation", least=0, below=2**31)
    split_seed: int | None = setting(
        None, "of splits, folds and --max_masks; by default --seed", least=0, below=2**31
    )
    image_size: tuple[int, int] | None = setting(None, "HxW; by default it follows the data")
    scale: float | None = setting(
        None, "resize images by this factor, keeping their shapes", above=0, most=16
    )
    tile: tuple[int, int] | None = setting(
        None, "HxW; inspect large images at full resolution, in overlapping tiles of this size"
    )
    roi: str | None = setting(None, "a mask file that is white where images are to be inspected")
    folds_file: str | None = setting(None, "a CSV of group and fold")
    fold: int | None = setting(None, "test on this fold, and train on the rest", least=0)
    val_fraction: float = setting(
        0.1, "the share of train that validates, if the data has no val split", least=0, below=1
    )
    target_recall: float | None = setting(
        None, "fit the threshold for this recall instead of the fewest errors", above=0, most=1
    )
    false_alarm_rate: float | None = setting(
        None, "fit the threshold to flag this share of good images", above=0, below=1
    )
    threshold: float | None = setting(None, "flag an image whose score is at least this")
    min_area: int | None = setting(
        None, "drop defects of fewer pixels; an image with none left is good", least=0, below=2**31
    )
    pixel_size: float | None = setting(
        None,
        "millimetres a pixel, to give each defect's length and area in those",
        above=0,
        most=1e6,
    )
    max_masks: int | None = setting(
        None, "train with the masks of only N defects, to see what more are worth", least=0
    )
    init_from: str | None = setting(None, "start from the weights of this run")
    init_scopes: tuple[str, ...] = setting((), "take only these scopes from init_from")

    num_gpus: int = setting(1, "towers on each host", least=1, most=MOST_TOWERS)
    device: str = setting("auto", "the towers' kind", choices=("auto", "cpu", "gpu"))
    placement: str = setting("cpu", "where variables live", choices=("cpu", "mirrored"))
    batch_size_per_gpu: int | None = setting(
        None, "set batch_size to N x towers x hosts x accumulate, or N x shards", least=1
    )
    accumulate: int = setting(1, "cut each batch into N passes, to save memory", least=1)
    shards: int | None = setting(
        None,
        "cut each batch into N fixed parts, for the same bits on up to N towers; 'none' keeps a "
        "model from choosing its own",
        least=1,
        most=MOST_TOWERS,
    )
    shard_threads: int | None = setting(
        None,
        "of each shard that a model chooses; by default its share of the cores",
        least=1,
        most=1024,
    )
    precision: str = setting(
        "float32", "of activations", choices=("float32", "bfloat16", "float16")
    )
    tf32: bool = setting(True, "let GPUs round the factors of float32 products to three digits")
    xla: bool = setting(False, "compile each tower with XLA")
    timeout: float = setting(
        300.0, "seconds to wait for another tower or host", above=0, most=10**6
    )
    cache_gb: float = setting(2.0, "memory for decoded training images", least=0)
    feature_cache_gb: float = setting(4.0, "memory for a frozen net's features", least=0)

    steps_per_eval: int | None = setting(None, "by default a quarter of the stage", least=1)
    steps_per_checkpoint: int | None = setting(None, "by default every two minutes", least=1)
    steps_per_log: int = setting(10, "for metrics.jsonl and TensorBoard", least=1)
    keep_checkpoints: int = setting(2, "the newest N are kept, beside the best", least=2)
    patience: int | None = setting(
        None, "end a stage after N evaluations without improvement", least=1
    )
    profile: bool = setting(False, "write a trace of a few steps into the run's folder")

    def __post_init__(self) -> None:
        check_fields(self)
        if (self.folds_file is None) != (self.fold is None):
            raise UserError("--folds_file and --fold go together. Give both, or neither.")
        if self.fixed_shards and self.accumulate > 1:
            raise UserError(
                "--shards and --accumulate do not go together: shards that share a device take "
                "the place of passes. Leave out --accumulate, and raise --shards to save memory."
            )
        if self.fixed_shards and self.xla:
            raise UserError(
                "--shards and --xla do not go together, since XLA chooses its kernels by timing "
                "them. Leave out one of them."
            )
        if self.target_recall and self.false_alarm_rate:
            raise UserError(
                "--target_recall and --false_alarm_rate each set the threshold. Give one, and "
                "'none' for the other if the run has saved it."
            )

    @property
    def fixed_shards(self) -> int | None:
        """Those that the user has given, and not the model."""
        return None if self.shard_threads else self.shards

    @property
    def reading(self) -> Reading:
        layout, encoding = (None if v == "auto" else v for v in (self.layout, self.encoding))
        return Reading(layout=layout, encoding=encoding, skip_bad=self.skip_bad)

    @property
    def seed_of_splits(self) -> int:
        return self.seed if self.split_seed is None else self.split_seed


# How a command runs, as opposed to what it computes.
HARDWARE = ("num_gpus", "device", "placement", "precision", "tf32", "xla", "timeout")
# These change a run's speed and what it writes, but not what it learns.
PACE = (
    "num_gpus",
    "device",
    "placement",
    "xla",
    "timeout",
    "cache_gb",
    "feature_cache_gb",
    "steps_per_checkpoint",
    "steps_per_log",
    "keep_checkpoints",
)
PATHS = ("data_dir", "unlabelled_dir", "folds_file", "init_from", "roi")
DECISION = ("threshold", "min_area", "pixel_size")  # Any command that uses a run may set these.
READING = ("layout", "encoding", "skip_bad")
PREDICTION = ("batch_size", *DECISION, *HARDWARE)
EVALUATION = ("data_dir", *READING, "folds_file", *PREDICTION)
AIMS = ("false_alarm_rate", "target_recall")  # Of a threshold.
CALIBRATION = ("data_dir", *READING, *AIMS, "batch_size", "num_gpus", "device")
# These speak of one command, so a run does not remember them.
_UNSAVED = ("stage", "model_dir", "batch_size_per_gpu", "profile")


@dataclass(frozen=True)
class Layer:
    """The settings that one source gives. Later layers win."""

    run: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    running_stages: dict[str, Any] = field(default_factory=dict)
    named_stages: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Layer:
        """From the keys of a settings file: `set` and `stage` may be tables."""
        values = dict(values)
        options = _table("set", values.pop("set", {}))
        if "pretrained" in values:  # A model's option, common enough to have a name of its own.
            options["pretrained"] = values.pop("pretrained")
        stages = values.pop("stage") if isinstance(values.get("stage"), Mapping) else {}
        known = [*settings_of(Settings), *settings_of(Stage), "set", "pretrained"]
        refuse_unknown(values, known, "setting")
        for name, table in stages.items():
            refuse_unknown(_table(f"stage.{name}", table), settings_of(Stage), "stage setting")
        if values.get("batch_size") and values.get("batch_size_per_gpu"):
            raise UserError("Give either batch_size or batch_size_per_gpu, not both.")
        named = {name: _stage_values(table) for name, table in stages.items()}
        return cls(checked(Settings, values), options, _stage_values(values), named)

    def for_stage(self, name: str, running: bool) -> dict[str, Any]:
        return (self.running_stages if running else {}) | self.named_stages.get(name, {})


def merge_settings(layers: Iterable[Layer]) -> Settings:
    values: dict[str, Any] = {}
    for layer in layers:
        if "batch_size" in layer.running_stages:
            values.pop("batch_size_per_gpu", None)
        if "shards" in layer.run:
            values.pop("shard_threads", None)
        values |= layer.run
    return Settings(**values)


def parse_settings(content: bytes, where: str) -> Layer:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
        values = tomllib.loads("\n".join(text.splitlines()))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not a TOML file in UTF-8: {error}.") from None
    check_format(values.pop("format_version", FORMAT_VERSION), where)
    try:
        return Layer.of(values)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def format_settings(settings: Settings, options: Mapping[str, Any], stages: Iterable[Stage]) -> str:
    """A settings file that repeats the run."""
    run = {k: v for k, v in dataclasses.asdict(settings).items() if k not in _UNSAVED}
    run["shards"] = settings.shards or "none"
    tables = {
        # A stage's defaults may not be empty, so an empty value is spelled out.
        stage.name: {k: "none" if v is None else v for k, v in stage_settings(stage).items()}
        for stage in stages
    }
    try:
        return tomli_w.dumps(
            {"format_version": FORMAT_VERSION, **_given(run), "set": _given(options)}
            | {"stage": tables}
        )
    except TypeError as error:
        raise UserError(
            f"A model's options must be numbers, text, booleans or tuples of them: {error}."
        ) from None


def stage_settings(stage: Stage) -> dict[str, Any]:
    return {name: described(getattr(stage, name)) for name in settings_of(Stage)}


def settings_by_stage(stages: Iterable[Stage]) -> dict[str, Any]:
    return {f"{k} of {stage.name}": v for stage in stages for k, v in stage_settings(stage).items()}


def settings_of_run(
    settings: Settings, options: Mapping[str, Any], stages: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """All in one table, under names such as `seed`, `set.width` and `seg.learning_rate`."""
    run = {k: v for k, v in dataclasses.asdict(settings).items() if k not in _UNSAVED}
    by_stage = {f"{stage}.{k}": v for stage, values in stages.items() for k, v in values.items()}
    named = {f"set.{name}": value for name, value in options.items()}
    return run | {"split_seed": settings.seed_of_splits} | named | by_stage


def check_format(version: Any, where: str) -> None:
    if type(version) is not int or version < 1:
        raise UserError(f"{where} is damaged: {version!r:.40} is no format version. Restore it.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{where} has format version {version!r}, but this towergrad reads only up to "
            f"{FORMAT_VERSION}. Upgrade towergrad to open it."
        )


def _table(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise UserError(f"{name} must be a table of settings, not {value!r}.")
    return dict(value)


def _stage_values(values: Mapping[str, Any]) -> dict[str, Any]:
    noted = {name: described(v) for name, v in values.items() if is_description(v)}
    typed = checked(Stage, {name: v for name, v in values.items() if name not in noted})
    typed |= {name: noted[name] for name in settings_of(Stage) if name in noted}
    # Epochs replace the step count of an earlier layer.
    return {"train_steps": None} | typed if "epochs" in typed else typed


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
