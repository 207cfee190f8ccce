"""A run's folder: its settings, what it knows of its data, and who may write to it."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import os
from collections.abc import Iterator

from towers.config.inspection import read_roi
from towers.config.settings import FORMAT_VERSION, Layer, parse_settings
from towers.data.geometry.roi import Roi
from towers.data.io import storage
from towers.data.io.images import encode_png
from towers.data.manifest import Manifest
from towers.data.source import Dataset
from towers.errors import UserError
from towers.internals.console import log
from towers.internals.versions import versions
from towers.runs import documents, locks
from towers.runs.checkpoints import Checkpoints
from towers.runs.facts import DataFacts
from towers.runs.migrations import migrated_facts
from towers.runs.seen import Seen, read_seen, write_seen
from towers.runs.split_list import Row, format_split, parse_split

RUNS = "runs"
_FACTS, _SETTINGS, _VERSIONS = "run.json", "settings.toml", "versions.json"
_ROI = "inspected_area.png"
_SPLIT, _MANIFEST = "split.csv", "data_manifest.json"


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = os.path.expanduser(path)
        self.checkpoints = Checkpoints(self.path)
        self.log_path = os.path.join(self.path, "metrics.jsonl")
        self.roi_path = os.path.join(self.path, _ROI)

    @classmethod
    def existing(cls, path: str | None) -> RunFolder:
        """The run at `path` or, without one, the newest under runs/."""
        if path is None:
            pointers = glob.glob(os.path.join(RUNS, "*", "checkpoint"))
            if not pointers:
                raise UserError(f"There is no run under {RUNS}/. Train first, or give --model_dir.")
            path = os.path.dirname(max(pointers, key=os.path.getmtime))
            log.info(f"Using the newest run, {path}.")
        folder = cls(path)
        if not folder.is_run:
            raise UserError(f"{path} is no run folder: it has no {_FACTS}. Check the path.")
        return folder

    @property
    def is_run(self) -> bool:
        return storage.exists(self._file(_FACTS))

    @property
    def has_progress(self) -> bool:
        return bool(self.checkpoints.numbers())

    def facts(self) -> DataFacts:
        try:
            content, version = documents.read_json(self._file(_FACTS))
            content = migrated_facts(
                content, version, self._began_in, lambda: self._settings().options
            )
            return documents.typed(DataFacts, content)
        except ValueError as error:
            raise UserError(f"{self._file(_FACTS)} is damaged ({error}). Restore it.") from None

    def settings(self) -> Layer:
        self.facts()  # Refuses a newer format before its settings can be misread.
        return self._settings()

    def _began_in(self) -> int:
        return self.checkpoints.newest().began_in if self.has_progress else FORMAT_VERSION

    def _settings(self) -> Layer:
        path = self._file(_SETTINGS)
        layer = parse_settings(documents.read_bytes(path), path)
        if "model" not in layer.run or not layer.named_stages:
            raise UserError(f"{path} is damaged: it lacks the model or its stages. Restore it.")
        return layer

    def split(self) -> list[Row]:
        """Empty for a run that stores none."""
        path = self._file(_SPLIT)
        is_stored = self.facts().stores_split and storage.exists(path)
        return parse_split(documents.read_bytes(path), path) if is_stored else []

    def store_split(self, dataset: Dataset) -> None:
        """Once. It goes on listing a file that --skip_bad leaves out later, which may come back."""
        if not (self.has_progress and storage.exists(self._file(_SPLIT))):
            documents.write_text(self._file(_SPLIT), format_split(dataset))

    def can_store_split(self) -> bool:
        return self.facts().stores_split or not storage.exists(self._file(_SPLIT))

    def manifest(self) -> Manifest | None:
        """Returns how the run's files were read. Without it, they are detected again."""
        try:
            return Manifest.parse(storage.read_bytes(self._file(_MANIFEST)))
        except FileNotFoundError:
            return None
        except ValueError:
            raise UserError(f"{self._file(_MANIFEST)} is damaged. Restore or remove it.") from None

    def store_manifest(self, manifest: Manifest) -> None:
        with documents.writing(path := self._file(_MANIFEST)):
            storage.write_bytes(path, manifest.dump())

    def seen(self) -> Seen:
        return read_seen(self.path, self.split)

    def seen_with(self, dataset: Dataset, origin: str | None) -> Seen | None:
        """None once it is noted, since it reads every picture. `origin` is --init_from's run."""
        if not self.has_progress:
            earlier = RunFolder.existing(origin).seen() if origin else Seen()
        elif (earlier := self.seen()).is_whole:
            return None
        return earlier.with_training_on(dataset)

    def versions(self) -> list[dict[str, str]]:
        """Of the software that has trained the run, oldest first, as far as they are noted."""
        try:
            content, _ = documents.read_json(self._file(_VERSIONS))
            return documents.typed(list[dict[str, str]], content["trained_with"])
        except storage.Unreachable:
            raise
        except (UserError, ValueError, KeyError):
            return []

    def note_versions(self) -> None:
        if (earlier := self.versions())[-1:] != [now := versions()]:
            documents.write_json(self._file(_VERSIONS), {"trained_with": [*earlier, now]})

    def describe(self, facts: DataFacts, settings_text: str, seen: Seen | None) -> None:
        documents.write_json(self._file(_FACTS), dataclasses.asdict(facts))
        if seen:
            write_seen(self.path, seen)
        documents.write_text(self._file(_SETTINGS), settings_text)

    def roi(self) -> Roi:
        return read_roi(self.roi_path)

    def keep_roi(self, roi: Roi | None) -> None:
        """The run has its own copy, so that it outlasts the user's file."""
        if roi is not None and not self.has_progress:
            with documents.writing(self.roi_path):
                storage.write_bytes(self.roi_path, encode_png((~roi.outside).astype("uint8") * 255))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._refuse_foreign_files()
        with documents.writing(self.path):
            storage.make_folder(self.path)
        with locks.locked(self.path) as self.checkpoints.confirm_lock:
            yield

    def _refuse_foreign_files(self) -> None:
        if self.is_run:
            self.facts()
            return
        if storage.exists(self.path) and not storage.is_folder(self.path):
            raise UserError(f"--model_dir {self.path} is a file. Name a folder.")
        for name in (
            _SETTINGS,
            _ROI,
            "checkpoint",
            "checkpoints",
            "metrics.jsonl",
            _SPLIT,
            _MANIFEST,
        ):
            if storage.exists(self._file(name)):
                raise UserError(
                    f"{self.path} holds a {name} that no towergrad run wrote. Use another "
                    "--model_dir, so that nothing is overwritten."
                )

    def _file(self, name: str) -> str:
        return os.path.join(self.path, name)
