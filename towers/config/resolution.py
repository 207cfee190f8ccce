"""Makes a job from what the caller said, what the run has saved, and the model's defaults."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from towers.cluster import gpus
from towers.cluster.hardware import cluster_hosts, join_cluster, local_placement
from towers.config import inspection
from towers.config.descriptions import described, is_description
from towers.config.fields import refuse_unknown
from towers.config.idle_settings import idle_settings
from towers.config.model_classes import load_model_class, reference_to, short_name
from towers.config.scopes import names_of
from towers.config.settings import HARDWARE, PATHS, Layer, Settings, merge_settings, parse_settings
from towers.config.sharding import with_default_shards
from towers.config.sizing import sized_for
from towers.config.trust import CODE_SETTINGS, refuse_untrusted, trust
from towers.data.geometry.roi import Roi
from towers.data.io import storage
from towers.data.source import Dataset
from towers.errors import UserError
from towers.internals.console import log
from towers.model import Model
from towers.runs import documents, inputs
from towers.runs.facts import DataFacts
from towers.runs.folder import RUNS, RunFolder
from towers.runs.job import Job, running_names
from towers.runs.splitting import for_training, remembered, to_survey
from towers.runs.updating import carried_over
from towers.stage import Stage
from towers.tasks import task_of

ModelLike = str | Model | type[Model] | None


def given_layers(model: ModelLike, config: Any, values: Mapping[str, Any]) -> list[Layer]:
    """What the caller said, weakest first: a settings file, a model object, then flags."""
    layers = []
    if config is not None:
        layers.append(parse_settings(documents.read_bytes(os.fspath(config)), os.fspath(config)))
    if isinstance(model, str):
        layers.append(Layer.of({"model": model}))
    elif isinstance(model, Model):
        layers.append(Layer({"model": reference_to(type(model))}, model.options))
    elif isinstance(model, type) and issubclass(model, Model):
        layers.append(Layer({"model": reference_to(model)}))
    elif model is not None:
        raise UserError(
            f"A model is a name or a towers.Model, not {type(model).__name__}. Wrap a Keras model "
            "in towers.KerasModel."
        )
    layers.append(Layer.of(values))
    if layers[-1].run.get("shards") and layers[-1].run.get("shard_threads"):
        raise UserError("The shards of --shards have one thread each. Leave out --shard_threads.")
    # A run's settings are no more the user's word as --config than in their own folder.
    folder = os.path.dirname(os.fspath(config or "")) or "."
    is_of_a_run = config is not None and RunFolder(folder).has_progress
    for name in CODE_SETTINGS:
        for layer in layers[is_of_a_run:]:
            trust(layer.run.get(name))
        if is_of_a_run:
            refuse_untrusted(getattr(merge_settings(layers), name), name, folder)
    return layers


@dataclasses.dataclass(frozen=True)
class _Config:
    """All that is settled before any file of the data is read."""

    settings: Settings
    model: Model
    layers: list[Layer]
    folder: RunFolder
    known: DataFacts | None  # Of the run that is resumed.
    data: Any  # From the caller or the model's own reader. None leaves it to the built-in ones.


def new_job(
    model: ModelLike, given: Sequence[Layer], data: Any = None, val_data: Any = None
) -> tuple[Job, Dataset]:
    """Makes a job to train, in four steps: its config, its data set, its inputs, its placement."""
    config = _config(model, given, data)
    dataset, surveyed, is_update = _read(config, val_data)
    config = _as_update(config) if is_update and task_of(config.model).maps else config
    dataset, is_stored = _split(config, dataset, from_python=data is not None)
    settings, facts, roi = _inputs(config, dataset, from_python=data is not None)
    facts = dataclasses.replace(facts, surveyed=surveyed)
    if config.known and is_stored:  # Its samples were compared, and --skip_bad may leave some out.
        facts = dataclasses.replace(facts, fingerprint=config.known.fingerprint)

    seen = inspection.as_trained_on(dataset.train, settings.tile, roi)
    defaults = config.model.stages_for(seen, settings.image_size)
    stages = _stages(defaults, settings, config.layers, max(len(cluster_hosts()[0]), 1))
    if not config.known:
        settings = with_default_shards(settings, config.model, config.layers, stages.values())
    placement = join_cluster(local_placement(settings))
    if unmet := list(_missing_objects(settings, stages, given)):
        raise UserError("\n".join(unmet))
    job = Job(settings, config.model, stages, facts, config.folder, placement, roi)
    job = dataclasses.replace(job, trained_on=seen)
    job.check_batches_fit()
    # A stage that has begun refuses a missing object later.
    for text in (
        *_missing_objects(settings, stages, config.layers),
        *idle_settings(job, given, dataset.splits),
    ):
        log.warning(text)
    return job, dataset


def _config(model: ModelLike, given: Sequence[Layer], data: Any) -> _Config:
    """If the folder holds a run, that run's settings fill in what is not given."""
    model_dir = merge_settings(given).model_dir
    saved = _saved_layers(RunFolder(model_dir), given, data) if model_dir else []
    first = saved or _layers_of_origin(model, given)
    settings, instance = model_for(model, [*first, *given])
    own = instance.read_data(settings.data_dir) if data is None else data
    folder = RunFolder(
        model_dir or default_model_dir(settings, inputs.name_of(own, settings.data_dir))
    )
    saved = saved if model_dir else _saved_layers(folder, given, data)
    is_demo = not settings.data_dir if own is None else getattr(own, "synthetic", False)
    defaults = [*([Layer.of(instance.demo)] if is_demo else []), *(saved or first)]
    if _options(defaults, given) != _options(first, given) and not isinstance(model, Model):
        earlier, (settings, instance) = instance, model_for(model, [*defaults, *given])
        if data is None and instance.options != earlier.options:  # Its reader may depend on them.
            own = instance.read_data(settings.data_dir)
    known = folder.facts() if saved else None
    instance = _as_trained(instance, None)
    defaults = [Layer({"val_fraction": 0.0}), *defaults] if instance.holds_out else defaults
    layers = [*(_for_stages_of(instance, layer) for layer in defaults), *given]
    settings = dataclasses.replace(merge_settings(layers), model=settings.model)
    task_of(instance).for_run(settings, ())
    settings = inspection.with_tile(settings, {k: v for each in given for k, v in each.run.items()})
    return _Config(settings, _as_trained(instance, known), layers, folder, known, own)


def _read(config: _Config, val_data: Any) -> tuple[Dataset, dict[str, Any], bool]:
    """Returns the data, its survey, by which the model is then settled, and if it is an update."""
    settings, resumed = config.settings, config.folder if config.known else None
    dataset = inputs.read_data(
        config.model,
        settings.data_dir,
        config.data,
        val_data,
        reading=inputs.reading_of(config.model, settings, config.known),
        manifest=remembered(resumed, settings, task_of(config.model)) if resumed else None,
    )
    model, known = config.model, config.known
    trained_on, is_update = (dataset.train, False) if known else to_survey(dataset, settings)
    model.settle(surveyed := known.surveyed if known else model.survey(trained_on))
    reading = dataclasses.replace(dataset.reading, good_only=model.learns_from_good_only)
    return dataclasses.replace(dataset, reading=reading), surveyed, is_update


def _as_update(config: _Config) -> _Config:
    origin = RunFolder.existing(config.settings.init_from)
    if kept := carried_over(origin, {name for layer in config.layers for name in layer.run}):
        log.info(f"Taken over from {origin.path}: {', '.join(f'--{name}' for name in kept)}.")
    settings = inspection.with_tile(dataclasses.replace(config.settings, **kept), {})
    return dataclasses.replace(config, settings=settings)


def _split(config: _Config, dataset: Dataset, from_python: bool) -> tuple[Dataset, bool]:
    resumed = config.folder if config.known else None
    return for_training(dataset, config.settings, config.model, from_python, resumed)


def _inputs(
    config: _Config, dataset: Dataset, from_python: bool
) -> tuple[Settings, DataFacts, Roi | None]:
    """Settles how samples reach the model. The settings come back as the run stores them."""
    settings, model, known, roi = config.settings, config.model, config.known, _roi(config)
    settings = settings if known else sized_for(dataset.train, settings, model)
    facts = inputs.survey(dataset, model, settings.image_size, from_python, known, settings.scale)
    if known:
        facts = dataclasses.replace(facts, stores_split=config.folder.can_store_split())
    if roi and facts.picture_size:
        inspection.check_roi_fits(roi, facts.picture_size)
    stored: dict[str, Any] = {
        "value_range": settings.value_range or facts.value_range,
        "image_size": facts.image_shape and facts.image_size,
        **{name: storage.absolute(path) for name in PATHS if (path := getattr(settings, name))},
    }
    file, _, name = (settings.layout or "").rpartition(":")
    stored |= {"layout": f"{storage.absolute(file)}:{name}"} if file.endswith(".py") else {}
    return dataclasses.replace(settings, **stored), facts, roi


def stored_job(model_dir: Any, model: ModelLike, values: Mapping[str, Any]) -> Job:
    """The job of a trained run. It runs on the hardware given now, not on that of its training."""
    folder = RunFolder.existing(model_dir and os.fspath(model_dir))
    saved = folder.settings()
    dropped = (*HARDWARE, *(("shards", "shard_threads") if "shard_threads" in saved.run else ()))
    run = {name: value for name, value in saved.run.items() if name not in dropped}
    layers = [dataclasses.replace(saved, run=run), *given_layers(model, None, values)]
    refuse_untrusted(merge_settings(layers).model, "model", folder.path)
    settings, instance = model_for(model, layers)
    facts, roi = folder.facts(), folder.roi() if settings.roi else None
    task_of(instance).for_run(settings, ())
    instance = _as_trained(instance, facts)
    stages = _stages(instance.stages(), settings, layers, hosts=1)
    return Job(settings, instance, stages, facts, folder, local_placement(settings), roi)


def _as_trained(model: Model, facts: DataFacts | None) -> Model:
    """Settles the model. A copy of it gets the options that its run is fixed to, if any."""
    if facts and facts.conventions.options:
        model = copy.copy(model)
        vars(model).update(facts.conventions.options)
    model.settle(facts.surveyed if facts else {})
    return model


def _roi(config: _Config) -> Roi | None:
    """A run that is resumed falls back on its own copy, if the user's file is gone."""
    if not (path := config.settings.roi):
        return None
    is_saved = config.known and config.folder.settings().run.get("roi") == storage.absolute(path)
    return (
        config.folder.roi() if is_saved and not storage.exists(path) else inspection.read_roi(path)
    )


def _saved_layers(folder: RunFolder, given: Sequence[Layer], data: Any) -> list[Layer]:
    if not folder.has_progress:
        return []
    saved = folder.settings()
    old, new = (short_name(merge_settings(layers).model) for layers in ([saved], [saved, *given]))
    if old.lower() != new.lower():
        raise UserError(f"{folder.path} holds a run of {old}, not {new}. Use another --model_dir.")
    if folder.facts().from_python and data is None:
        raise UserError(f"{folder.path} was trained on data from Python. Pass the same data again.")
    for name in CODE_SETTINGS:
        refuse_untrusted(getattr(merge_settings([saved, *given]), name), name, folder.path)
    return [saved]


def _layers_of_origin(model: ModelLike, given: Sequence[Layer]) -> list[Layer]:
    """The model and options of --init_from's run, which its weights fit. Given ones win."""
    path = merge_settings(given).init_from
    if not path or isinstance(model, Model) or not RunFolder(path).has_progress:
        return []
    origin = RunFolder(path).settings()
    layer = Layer({"model": origin.run["model"]}, origin.options)
    reference = merge_settings([layer, *given]).model
    refuse_untrusted(reference, "model", path)
    cls = model if isinstance(model, type) else load_model_class(reference)
    kin = [each.__name__.lower() for each in cls.__mro__]
    return [layer] if short_name(origin.run["model"]).lower() in kin else []


def _missing_objects(
    settings: Settings, stages: Mapping[str, Stage], layers: Sequence[Layer]
) -> Iterator[str]:
    for name in running_names(settings, list(stages.values())):
        values = {k: v for layer in layers for k, v in layer.for_stage(name, True).items()}
        for key, noted in values.items():
            if is_description(noted) and noted != (now := described(getattr(stages[name], key))):
                yield (
                    f"The settings give {key} of {name} as {noted}, which only the model's code "
                    f"or a keyword of towers.train can supply. Those now give {now}."
                )


def _for_stages_of(model: Model, layer: Layer) -> Layer:
    """A subclass or an option may have dropped stages that `demo` or a saved run names."""
    names = {stage.name for stage in declared_stages(model)}
    kept = {name: values for name, values in layer.named_stages.items() if name in names}
    return dataclasses.replace(layer, named_stages=kept)


def declared_stages(model: Model) -> list[Stage]:
    return _listed(model.stages())


def _listed(stages: Stage | Sequence[Stage]) -> list[Stage]:
    return [stages] if isinstance(stages, Stage) else list(stages)


def _options(*groups: Sequence[Layer]) -> dict[str, Any]:
    return {k: v for layers in groups for layer in layers for k, v in layer.options.items()}


def default_model_dir(settings: Settings, data: str) -> str:
    name = re.sub(r"[^\w.-]+", "-", f"{short_name(settings.model)}-{data}")
    return os.path.join(RUNS, name)


def model_for(model: ModelLike, layers: Sequence[Layer]) -> tuple[Settings, Model]:
    settings = merge_settings(layers)
    if settings.device == "cpu":
        gpus.leave_alone()  # Before the model's code can reach them.
    if isinstance(model, Model):
        if layers[-1].options:
            raise UserError("Pass options to the model's constructor, or give its class instead.")
        return settings, model
    cls = model if isinstance(model, type) else load_model_class(settings.model)
    trust(reference_to(cls))  # The form in which a run stores it.
    return dataclasses.replace(settings, model=reference_to(cls)), cls(**_options(layers))


def _stages(
    defaults: Stage | Sequence[Stage], settings: Settings, layers: Sequence[Layer], hosts: int
) -> dict[str, Stage]:
    declared = _listed(defaults)
    names = [stage.name for stage in declared]
    for index, stage in enumerate(declared):
        if stage.name in (*names[:index], "all") or not re.fullmatch(r"[\w-]+", stage.name):
            raise UserError(f"Give the stage {stage.name!r} a one-word name of its own.")
        refuse_unknown(names_of(stage.needs), names[:index], f"stage before {stage.name}")
    for layer in layers:
        refuse_unknown(layer.named_stages, names, "stage")
    running, stages = running_names(settings, declared), {}
    for stage in declared:
        values: dict[str, Any] = {}
        for layer in layers:
            values |= layer.for_stage(stage.name, stage.name in running)
        values = {name: value for name, value in values.items() if not is_description(value)}
        if settings.batch_size_per_gpu and stage.name in running:
            towers = settings.fixed_shards or settings.num_gpus * hosts
            values["batch_size"] = settings.batch_size_per_gpu * towers * settings.accumulate
        stages[stage.name] = dataclasses.replace(stage, **values)
    return stages
