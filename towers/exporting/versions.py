"""An export folder: numbered versions, each whole from the moment it appears and never changed."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from towers.errors import UserError
from towers.runs.documents import typed

FORMAT_VERSION = 3
MODEL_FILES = {"savedmodel": "saved_model.pb", "onnx": "model.onnx"}
MANIFEST = "assets.extra/towergrad.json"  # TensorFlow leaves that folder to others.
LEDGER = ".published"  # Each version's manifest, which outlasts the version.


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a version says about itself, beside its graph."""

    model: str
    run: str  # The name of the run's folder.
    stage: str
    step: int
    checksum: str  # Of the weights.
    outputs: list[str]
    labels: list[str]
    palette: list[list[int]]
    calibration: dict[str, Any]
    preprocessing: dict[str, Any] | None  # From a file to the tensor "image", if there is one.
    # Of a defect model: the names of the kinds, and the number that regions are padded to.
    regions: dict[str, Any] | None = None
    unusable_causes: list[str] | None = None  # What each value of that output means.
    value_range: tuple[float, float] | None = None  # The camera's values that become 0 and 1.
    stored_white: bool = True  # Its run does not invert a deep TIFF that says "white is zero".
    in_bfloat16: list[str] = field(default_factory=list)  # How those nodes' names start.
    validation_scores: dict[str, list[float]] = field(default_factory=dict)  # By verdict.

    def as_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    def write(self, version: Path) -> None:
        (version / MANIFEST).parent.mkdir(exist_ok=True)
        (version / MANIFEST).write_text(json.dumps(self.as_json(), indent=1) + "\n")

    @classmethod
    def read(cls, version: Path) -> Manifest:
        try:
            content = json.loads((version / MANIFEST).read_bytes())
            if (found := content["format_version"]) > FORMAT_VERSION:
                raise UserError(
                    f"{version} has format version {found}, but this towergrad reads only up to "
                    f"{FORMAT_VERSION}. Upgrade towergrad to open it."
                )
            names = (each.name for each in dataclasses.fields(cls))
            return typed(cls, {name: content[name] for name in names if name in content})
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise UserError(
                f"{version / MANIFEST} is missing or damaged. Write a new version with "
                "towers export."
            ) from None


def local_folder(export_dir: str) -> Path:
    if "://" in export_dir:
        raise UserError(
            f"{export_dir} is a URL, but the server reads a local folder. Copy the versions into "
            "one, and give that."
        )
    return Path(export_dir).expanduser()


def versions_in(folder: Path) -> dict[int, Path]:
    """Oldest first."""
    children = folder.iterdir() if folder.is_dir() else ()
    return dict(sorted((int(path.name), path) for path in children if path.name.isdecimal()))


def check_folder(export_dir: str, format: str) -> Path:
    """Refuse a folder that cannot take the next version, before any work is spent on that."""
    folder = local_folder(export_dir)
    for version in versions_in(folder).values():
        for other, name in MODEL_FILES.items():
            if other != format and (version / name).exists():
                raise UserError(
                    f"{folder} holds {other} versions, and their server could not load one in "
                    f"the format {format}. Give each format its own --export_dir."
                )
    with draft_in(folder):
        return folder


def refuse_other_run(folder: Path, run: str) -> None:
    """For a `run` that the user has not named. The newest may well be a mere experiment."""
    if versions_in(folder) and getattr(newest := _newest(folder), "run", None) != run:
        holds = f"the run {newest.run}" if newest else "an unknown run"
        raise UserError(
            f"{folder} holds versions of {holds}, and the newest run is {run}. Say which run to "
            "publish with --model_dir."
        )


def _newest(folder: Path) -> Manifest | None:
    with contextlib.suppress(IndexError, UserError):
        return Manifest.read([*versions_in(folder).values()][-1])
    return None


def check_successor(folder: Path, manifest: Manifest) -> list[str]:
    """A server switches to the next version by itself, so its clients must still understand it."""
    if not (newest := _newest(folder)):
        return []
    old, new = set(newest.outputs), set(manifest.outputs)
    # Clients pass over added outputs. But a lone output is answered without its name.
    if old != new and not (old < new and len(old) > 1):
        raise UserError(
            f"{folder} holds {newest.model}, whose clients expect the outputs {newest.outputs}, "
            f"but {manifest.model} gives {manifest.outputs}. Check --model_dir, or give this "
            "model its own --export_dir."
        )
    notes = []
    if added := sorted(new - old):
        notes.append(f"The version before lacks the outputs {', '.join(added)}.")
    if newest.model != manifest.model:
        notes.append(f"The version before is {newest.model}; serve --name keeps its URL.")
    if newest.labels != manifest.labels:
        notes.append("The version before has other labels.")
    if newest.preprocessing != manifest.preprocessing:
        notes.append("The version before takes tensors of another shape.")
    return notes


def was_published(folder: Path, manifest: Manifest) -> bool:
    """Also if that version has been removed since, to roll it back."""
    live = (version / MANIFEST for version in versions_in(folder).values())
    for path in (*live, *versions_in(folder / LEDGER).values()):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            other = json.loads(path.read_bytes())
            deciding = ("checksum", "calibration", "unusable_causes")
            if all(other.get(name) == getattr(manifest, name) for name in deciding):
                return True
    return False


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """An empty folder that servers pass over. It is removed unless it is published."""
    draft = folder / f".draft-{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for other in folder.glob(".draft-" + "[0-9a-f]" * 32):
            # The system frees the lock of an export that was killed, so that its draft goes here.
            with contextlib.suppress(OSError), _removed_after(other):
                pass
        with _removed_after(draft):
            draft.mkdir()
            yield draft
    except OSError as error:
        raise UserError(
            f"Cannot write into {folder}: {error.strerror or error}. Free some space, or give "
            "another --export_dir."
        ) from None


@contextlib.contextmanager
def _removed_after(draft: Path) -> Iterator[None]:
    """Raises TimeoutError, an OSError, if the draft belongs to an export that is still running."""
    lock = Path(f"{draft}.lock")
    with filelock.FileLock(lock, blocking=False):
        try:
            yield
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            lock.unlink(missing_ok=True)


def publish(draft: Path) -> Path:
    """Make a draft the next version. A number is never used twice, even after a roll-back."""
    folder, manifest = draft.parent, (draft / MANIFEST).read_text()
    (ledger := folder / LEDGER).mkdir(exist_ok=True)
    while True:
        number = str(max([*versions_in(folder), *versions_in(ledger)], default=0) + 1)
        with contextlib.suppress(FileExistsError):  # Another export took the number first.
            (ledger / number).touch(exist_ok=False)
            break
    version = draft.rename(folder / number)
    (ledger / number).write_text(manifest)
    return version
