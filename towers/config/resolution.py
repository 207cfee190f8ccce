"""Makes a job from what the caller said, what the run has saved, and the model's defaults."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from towers.cluster import gpus
from towers.cluster.hardware import join_cluster, local_placement
from towers.config import inspection
from towers.config.descriptions import described, is_description
from towers.config.fields import refuse_unknown
from towers.config.idle_settings import idle_settings
from towers.config.model_classes import load_model_class, reference_to, short_name
from towers.config.scopes import names_of
from towers.config.settings import HARDWARE, PATHS, Layer, Settings, merge_settings, parse_settings
from towers.config.sizing import sized_for
from towers.config.trust import CODE_SETTINGS, refuse_untrusted, trust
from towers.data.geometry.roi import Roi
from towers.data.io import storage
from towers.data.layouts import data_name
from towers.data.source import Dataset
from towers.errors import UserError
from towers.internals.console import log
from towers.model import Model
from towers.runs import documents, inputs
from towers.runs.folder import RUNS, RunFolder
from towers.runs.job import Job, running_names
from towers.runs.splitting import for_training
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
    # A run's settings are no more the user's word as --config than in their own folder.
    folder = os.path.dirname(os.fspath(config or "")) or "."
    is_of_a_run = config is not None and RunFolder(folder).has_progress
    for name in CODE_SETTINGS:
        for layer in layers[is_of_a_run:]:
            trust(layer.run.get(name))
        if is_of_a_run:
            refuse_untrusted(getattr(merge_settings(layers), name), name, folder)
    return layers


def new_job(
    model: ModelLike, given: Sequence[Layer], data: Any = None, val_data: Any = None
) -> tuple[Job, Dataset]:
    """A job to train. If its folder holds a run, that run's settings fill in what is not given."""
    model_dir = merge_settings(given).model_dir or _run_on_path(model, given, data)
    saved = _saved_layers(RunFolder(model_dir), given, data) if model_dir else []
    origin = [] if saved else _layers_of_origin(model, given)
    settings, instance = model_for(model, [*origin, *saved, *given])
    known = RunFolder(model_dir).facts() if model_dir and saved else None
    reading = inputs.reading_of(instance, settings, known)
    dataset = inputs.read_data(instance, settings.data_dir, data, val_data, reading=reading)
    folder = RunFolder(model_dir or default_model_dir(settings, dataset.name))
    saved = saved if model_dir else _saved_layers(folder, given, data)

    defaults = [*([Layer.of(instance.demo)] if dataset.synthetic else []), *origin, *saved]
    if _options(defaults, given) != _options(origin, given) and not isinstance(model, Model):
        earlier, (settings, instance) = instance, model_for(model, [*defaults, *given])
        has_reader = type(instance).read_data is not Model.read_data
        if has_reader and instance.options != earlier.options:  # It may depend on them.
            dataset = inputs.read_data(instance, settings.data_dir, data, val_data, reading=reading)
    layers = [*(_for_stages_of(instance, layer) for layer in defaults), *given]
    settings = dataclasses.replace(merge_settings(layers), model=settings.model)
    inspection.check_task_inspects(task_of(instance), settings)
    settings = inspection.with_tile(settings, {k: v for each in given for k, v in each.run.items()})
    roi = _roi(settings, folder, saved)
    known = folder.facts() if saved else None
    dataset = dataclasses.replace(dataset, reading=inputs.reading_of(instance, settings, known))
    dataset, is_stored = for_training(
        dataset, settings, task_of(instance), data is not None, folder if saved else None
    )
    settings = settings if saved else sized_for(dataset.train, settings, instance)
    facts = inputs.survey(
        dataset, instance, settings.image_size, data is not None, known, settings.scale
    )
    if known and is_stored:  # Each sample has been compared, and --skip_bad may leave some out.
        facts = dataclasses.replace(facts, fingerprint=known.fingerprint)
    if roi and facts.picture_size:
        inspection.check_roi_fits(roi, facts.picture_size)
    paths: dict[str, Any] = {
        name: storage.absolute(path) for name in PATHS if (path := getattr(settings, name))
    }
    file, _, name = (settings.layout or "").rpartition(":")
    paths |= {"layout": f"{storage.absolute(file)}:{name}"} if file.endswith(".py") else {}
    if not settings.value_range and facts.value_range:
        settings = dataclasses.replace(settings, value_range=facts.pixel_scale.value_range)
    size = facts.image_shape and facts.image_shape[:2]
    settings = dataclasses.replace(settings, image_size=size, **paths)
    placement = join_cluster(local_placement(settings))
    seen = inspection.as_trained_on(dataset.train, settings.tile, roi)
    stages = _stages(instance.stages_for(seen, size), settings, layers, placement.host.count)
    if unmet := list(_missing_objects(settings, stages, given)):
        raise UserError("\n".join(unmet))
    for text in _missing_objects(settings, stages, layers):  # A stage that has begun refuses it.
        log.warning(text)
    job = Job(
        settings=settings,
        model=instance,
        stages=stages,
        facts=facts,
        folder=folder,
        placement=placement,
        roi=roi,
    )
    job.check_batches_fit()
    for text in idle_settings(job, given, dataset.splits):
        log.warning(text)
    return job, dataset


def stored_job(model_dir: Any, model: ModelLike, values: Mapping[str, Any]) -> Job:
    """The job of a trained run. It runs on the hardware given now, not on that of its training."""
    folder = RunFolder.existing(model_dir and os.fspath(model_dir))
    saved = folder.settings()
    run = {name: value for name, value in saved.run.items() if name not in HARDWARE}
    layers = [dataclasses.replace(saved, run=run), *given_layers(model, None, values)]
    refuse_untrusted(merge_settings(layers).model, "model", folder.path)
    settings, instance = model_for(model, layers)
    inspection.check_task_inspects(task_of(instance), settings)
    return Job(
        settings=settings,
        model=instance,
        stages=_stages(instance.stages(), settings, layers, hosts=1),
        facts=folder.facts(),
        folder=folder,
        placement=local_placement(settings),
        roi=folder.roi() if settings.roi else None,
    )


def _run_on_path(model: ModelLike, given: Sequence[Layer], data: Any) -> str | None:
    """The default folder, if it holds a run. That run says how its files are to be read."""
    if data is not None or not (path := merge_settings(given).data_dir):
        return None
    settings = model_for(model, [*_layers_of_origin(model, given), *given])[0]
    model_dir = default_model_dir(settings, data_name(os.path.expanduser(path)))
    return model_dir if RunFolder(model_dir).has_progress else None


def _roi(settings: Settings, folder: RunFolder, saved: Sequence[Layer]) -> Roi | None:
    """A run that is resumed falls back on its own copy, if the user's file is gone."""
    if not (path := settings.roi):
        return None
    is_saved = any(layer.run.get("roi") == storage.absolute(path) for layer in saved)
    is_gone = is_saved and not storage.exists(path)
    return folder.roi() if is_gone else inspection.read_roi(path)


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
            towers = settings.shards or settings.num_gpus * hosts
            values["batch_size"] = settings.batch_size_per_gpu * towers * settings.accumulate
        stages[stage.name] = dataclasses.replace(stage, **values)
    return stages
