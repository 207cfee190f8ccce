"""Checkpoints: ordinary TensorFlow ones, each made valid by a JSON marker that is written last."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import tensorflow as tf
from pydantic import Field

from towers.data.io import storage
from towers.engine.placement import ONCE
from towers.engine.variables import State
from towers.errors import TrainingError, UserError
from towers.internals.console import log
from towers.runs import documents
from towers.runs.documents import Count

MAX_SKIPS_IN_A_ROW = 10
CALIBRATED_ON = "calibrated_on"  # In a calibration that `towers calibrate` fitted: its data.
_TENSORS = (".index", ".data-00000-of-00001")
# Only what we write, or TensorFlow on its way to that, so that no other file is ever removed.
_FILE = re.compile(
    r"ckpt-(\d{6,})((\.json|\.index|\.data-00000-of-00001)"
    r"((\.[0-9a-f]{8})?\.partial|\.tempstate\d+)?)"
)


@dataclass
class StageRecord:
    """How far one stage has come."""

    length: Annotated[Count, Field(ge=1)]  # Of its schedule, fixed when it starts.
    step: Count = 0
    attempt: Count = 1  # Goes up when a stale stage starts again.
    stale: bool = False
    skipped: Count = 0
    skipped_in_a_row: Count = 0
    stopped_early: bool = False
    evaluations_since_best: Count = 0
    best_value: float | None = None
    best_step: Count | None = None
    best_checkpoint: Count | None = None
    validation: dict[str, Any] = field(default_factory=dict)
    calibration: dict[str, Any] = field(default_factory=dict)
    variables: list[str] | None = None  # Those that it changes, if it has noted them.
    owes_evaluation: bool = False  # That of `step` was cut short.
    rate_factor: Annotated[float, Field(ge=0, lt=math.inf)] = 1.0  # Hooks scale the rate by it.
    goal: Count | None = None  # The step that it was last asked to reach.
    evaluation_failed: bool = False  # Its last one gave a loss that is not finite.
    functions: dict[str, list[float]] = field(default_factory=dict)  # Sketches of the stage's own.
    earlier_calibrations: list[dict[str, Any]] = field(default_factory=list)  # Oldest first.
    scores: dict[str, list[float]] = field(default_factory=dict)  # A sample of them, by verdict.
    doubtful: list[str] | None = None  # Validation samples whose label looks wrong, worst first.
    controls: dict[str, Any] = field(default_factory=dict)  # What hooks have told its sampler.

    def set_calibration(self, new: dict[str, Any]) -> None:
        """One that `towers calibrate` fits or has fitted leaves the earlier one on record."""
        if self.calibration and CALIBRATED_ON in {*new, *self.calibration}:
            self.earlier_calibrations = [*self.earlier_calibrations, self.calibration]
        self.calibration = new

    @property
    def is_finished(self) -> bool:
        has_ended = self.stopped_early or self.step >= (self.goal or self.length)
        return has_ended and not self.owes_evaluation

    @property
    def diverged(self) -> bool:
        return self.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW

    def __post_init__(self) -> None:
        if not all(isinstance(each, str) for each in [*self.calibration.get("warnings", [])]):
            raise ValueError("warnings must be text")
        if math.isnan(self.calibration.get("threshold", 0)):
            raise ValueError("threshold cannot be NaN")


@dataclass
class Metadata:
    """All that a checkpoint holds beside its tensors."""

    number: Count = 0
    stage: str = ""  # The one that was running.
    stages: dict[str, StageRecord] = field(default_factory=dict)
    inherited: list[str] = field(default_factory=list)  # Stages that came trained, by init_from.
    log_lines: Count = 0
    defaults: dict[str, Any] = field(default_factory=dict)  # The model's, when the run began.
    fallback: Count = 0  # The checkpoint to go back to if the stage diverges; 0 is a new start.
    hooks: dict[str, Any] = field(default_factory=dict)  # Their states, by class.
    began_in: Count = 1  # The version of the format when the run began, for migrations.
    probe: dict[str, list[float]] = field(default_factory=dict)  # See `probe.py`.

    @property
    def record(self) -> StageRecord:
        return self.stages[self.stage]


class _Damaged(Exception):
    pass


class Checkpoints:
    def __init__(self, model_dir: str) -> None:
        self._model_dir = model_dir
        self._folder = os.path.join(model_dir, "checkpoints")
        self._damaged: set[int] = set()
        self.confirm_lock: Callable[[], None] = lambda: None  # Raises if the folder has been lost.

    def numbers(self) -> list[int]:
        """Of the checkpoints that have a marker, oldest first."""
        return sorted(number for number, suffix, _ in self._files() if suffix == ".json")

    def load(self, best: bool = False) -> tuple[Metadata, State]:
        """The newest sound checkpoint or, with `best`, the best one of its stage."""
        # Listed anew each time, since a running trainer adds and removes checkpoints.
        while untried := [number for number in self.numbers() if number not in self._damaged]:
            number = untried[-1]
            try:
                marker = self._read_marker(number)
                chosen = marker.record.best_checkpoint
                if best and chosen not in (None, *self._damaged):
                    number = chosen or number
                    marker = self._read_marker(number)
                return marker, self._read_state(number)
            except _Damaged as error:
                self._damaged.add(number)
                if number in self.numbers():
                    log.warning(f"{self._prefix(number)} is damaged ({error}); trying another.")
        if self.numbers():
            raise UserError(
                f"Every checkpoint in {self._folder} is damaged. Restore one from a copy, or "
                "train anew in another --model_dir."
            )
        raise UserError(f"{self._model_dir} has no checkpoint yet. Train first.")

    def newest(self) -> Metadata:
        """Of those that `load` has not found damaged. It reads no tensor, if it can."""
        with contextlib.suppress(_Damaged):
            return self._read_marker(max(set(self.numbers()) - self._damaged, default=0))
        return self.load()[0]

    def load_number(self, number: int) -> tuple[Metadata, State]:
        try:
            return self._read_marker(number), self._read_state(number)
        except _Damaged as error:
            raise UserError(
                f"{self._prefix(number)} is damaged ({error}). Restore it from a copy, or train "
                "anew in another --model_dir."
            ) from None

    def load_all(self) -> Iterator[tuple[Metadata, State]]:
        """The sound ones, oldest first."""
        for number in self.numbers():
            with contextlib.suppress(_Damaged):
                yield self._read_marker(number), self._read_state(number)

    def next_number(self) -> int:
        return max(self.numbers(), default=0) + 1

    def save(self, marker: Metadata, state: Mapping[str, np.ndarray], keep: int) -> None:
        prefix = self._prefix(marker.number)
        with documents.writing(prefix, tf.errors.OpError):
            self._remove_all_but(set(self.numbers()))  # What a killed run left half written.
            try:
                with storage.writing_into(self._folder) as local:
                    _write_tensors(os.path.join(local, os.path.basename(prefix)), state)
                self.write_marker(marker)
            except Exception:
                self._remove_all_but(set(self.numbers()))
                raise
            self.point_at(marker.number)
            self._prune(marker, keep)

    def _prune(self, marker: Metadata, keep: int) -> None:
        newest = [number for number in self.numbers() if number not in self._damaged][-keep:]
        # Each of the newest may become the one to resume from, and then needs its own best.
        best = {
            record.best_checkpoint
            for number in newest
            for record in self._stages_of(number)
            if record.best_checkpoint and not record.stale
        }
        self._remove_all_but({*newest, *best, marker.fallback})

    def write_marker(self, marker: Metadata) -> None:
        self.confirm_lock()  # An upload may have stalled for long.
        documents.write_json(self._prefix(marker.number) + ".json", dataclasses.asdict(marker))

    def point_at(self, number: int) -> None:
        """Write the file by which `tf.train.load_checkpoint(model_dir)` finds a checkpoint."""
        pointer = f'model_checkpoint_path: "checkpoints/{os.path.basename(self._prefix(number))}"\n'
        documents.write_text(os.path.join(self._model_dir, "checkpoint"), pointer)

    def _prefix(self, number: int) -> str:
        return os.path.join(self._folder, f"ckpt-{number:06d}")

    def _files(self) -> list[tuple[int, str, str]]:
        names = storage.children(self._folder) if storage.is_folder(self._folder) else []
        matches = filter(None, map(_FILE.fullmatch, names))
        return [(int(m[1]), m[2], os.path.join(self._folder, m[0])) for m in matches]

    def _remove_all_but(self, numbers: set[int]) -> None:
        self.confirm_lock()
        # Markers go first, so that none ever points at missing tensors.
        for number, _, path in sorted(self._files(), key=lambda file: file[1] != ".json"):
            if number not in numbers:
                try:
                    with contextlib.suppress(FileNotFoundError):
                        storage.remove(path)
                except (OSError, storage.Unreachable) as error:
                    numbers = {*numbers, number}
                    log.warning(f"An old checkpoint stays, since it cannot be removed: {error}")

    def _stages_of(self, number: int) -> list[StageRecord]:
        try:
            return list(self._read_marker(number).stages.values())
        except _Damaged:
            return []

    def _read_marker(self, number: int) -> Metadata:
        path = self._prefix(number) + ".json"
        try:
            marker = documents.typed(Metadata, documents.read_json(path)[0])
            if marker.stage not in marker.stages or marker.number != number:
                raise ValueError("its stage or its number is wrong")
            return marker
        except ValueError as error:
            raise _Damaged(f"{os.path.basename(path)} cannot be read: {error}") from None
        except UserError:
            if storage.exists(path):
                raise
            raise _Damaged("its marker is gone") from None

    def _read_state(self, number: int) -> State:
        prefix = self._prefix(number)
        try:
            # Also for local files, since the reader takes [, * and \ in a path for wildcards.
            with storage.fetched([prefix + suffix for suffix in _TENSORS]) as local:
                path = os.path.join(local, os.path.basename(prefix))
                reader = tf.compat.v1.train.NewCheckpointReader(path)
                names = sorted(reader.get_variable_to_shape_map())
                return {name: np.asarray(reader.get_tensor(name)) for name in names}
        except (storage.Unreachable, tf.errors.PermissionDeniedError) as error:
            # Not damage: falling back on an older checkpoint would throw a sound one away.
            raise TrainingError(
                f"Cannot read {prefix} just now ({getattr(error, 'message', error)}). Nothing was "
                "changed; check the permissions and the connection, then run the command again."
            ) from None
        except (tf.errors.OpError, FileNotFoundError, RuntimeError, ValueError, IndexError):
            raise _Damaged("its tensors are missing or fail their checksums") from None


def _write_tensors(prefix: str, state: Mapping[str, np.ndarray]) -> None:
    with tf.Graph().as_default() as graph:
        inputs = [tf.compat.v1.placeholder(value.dtype) for value in state.values()]
        save = tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=list(state),
            shape_and_slices=[""] * len(state),
            tensors=inputs,
        )
    with ONCE.session(graph) as session:
        session.run(save, dict(zip(inputs, state.values(), strict=True)))
