"""Sharded TFRecords in the ImageNet convention, from `towers prepare` or from other writers."""

from __future__ import annotations

import bisect
import gzip
import io
import json
import re
import shutil
import tempfile
import weakref
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from towers.data.io import storage
from towers.data.io.files import Files
from towers.data.io.problems import BadFile, naming, some
from towers.data.io.tfrecord import Features, is_header, read_records
from towers.data.layouts import verdicts
from towers.data.layouts.folders import split_within
from towers.data.layouts.layout import KINDS, RECORDS, Layout
from towers.data.scan.classes import Classes
from towers.data.scan.listing import Entry, Listing
from towers.data.source import NO_LABEL
from towers.errors import UserError

MANIFEST = "towers_manifest.json"
MANIFEST_VERSION = 2  # Adds kinds of defect, ignored pixels in defect masks, and deep images.
UNFINISHED = "unfinished_"

IMAGE = "image/encoded"
MASK = "image/segmentation/class/encoded"
LABEL = "image/class/label"
SYNSET = "image/class/synset"
TEXT = "image/class/text"
FILENAME = "image/filename"
GROUP = "image/group"
KIND = "image/defect/kind"

_SHARD = re.compile(r"(?P<stem>.*\D)(?P<number>\d+)-of-(?P<count>\d{1,6})(\.tfrecords?|\.gz)*$")
_RECORDS = re.compile(r"\.(tfrecords?|tfrec|record)(\.gz)?$", re.IGNORECASE)
_MAX_LABEL = 1_000_000
_MOST_AWAITED = 256


@dataclass(frozen=True, slots=True)
class _Record:
    offset: int
    label: int | None
    class_name: str
    filename: str
    group: str
    kind: str
    has_mask: bool


class _RecordStore:
    """Finds each image and mask again by its shard and offset."""

    def __init__(self) -> None:
        self.paths: dict[str, str] = {}
        self.places: dict[str, tuple[str, int, str]] = {}
        self._bounds: dict[str, list[int]] = {}  # Where each shard's records start, and its end.
        self._awaiting_mask: dict[tuple[str, int], Features] = {}

    def index(self, files: Files, shard: str) -> list[_Record]:
        self.paths[shard] = self._seekable(files, shard)
        with storage.open_file(self.paths[shard]) as file:
            records = [_summary(offset, features) for offset, features in read_records(file)]
            self._bounds[shard] = [*(record.offset for record in records), file.tell()]
        return records

    def read(self, name: str) -> bytes:
        shard, offset, key = self.places[name]
        # A mask is asked for right after its image, which lies in the same record.
        features = self._awaiting_mask.pop((shard, offset), None) if key == MASK else None
        features = features or self._features(shard, offset)
        if key == IMAGE and MASK in features:
            if len(self._awaiting_mask) > _MOST_AWAITED:  # A good image's mask is not read.
                self._awaiting_mask.clear()
            self._awaiting_mask[shard, offset] = {MASK: features[MASK]}
        return value if isinstance(value := features[key], bytes) else b""

    def _features(self, shard: str, offset: int) -> Features:
        end = self._bounds[shard][bisect.bisect(self._bounds[shard], offset)]
        with naming(shard):
            record = storage.read_bytes(self.paths[shard], offset, end)  # One request in a bucket.
            if len(record) < end - offset:
                raise UserError("it has been cut short. Copy it again.")
            return next(read_records(io.BytesIO(record)))[1]

    def _seekable(self, files: Files, shard: str) -> str:
        """The shard's path, or that of an unpacked copy: compressed data cannot be entered."""
        start = files.head(shard, 12)
        gzipped = start.startswith(b"\x1f\x8b") and not is_header(start)
        if not gzipped and not files.zipped:
            return files.locate(shard)
        with (
            files.open(shard) as file,
            tempfile.NamedTemporaryFile(prefix="towers-", delete=False) as copy,
        ):
            weakref.finalize(self, storage.remove, copy.name)
            shutil.copyfileobj(gzip.GzipFile(fileobj=file) if gzipped else file, copy)
        return copy.name


def _fits(files: Files, kind: str) -> str:
    if UNFINISHED + MANIFEST in files:
        raise UserError(
            f"{files.path} is the output of a `towers prepare` that has not finished. "
            "Wait for it, or delete the folder and run it again."
        )
    if manifest := _manifest(files):
        return f"{MANIFEST} says so" * (manifest["kind"] == kind)
    shards = _shards(files) if kind == "classification" else []
    return f"{shards[0]} is named like a shard" if shards else ""


def _read(files: Files, listing: Listing) -> None:
    manifest, store = _manifest(files), _RecordStore()
    kind, classes, problems = listing.kind, listing.classes, listing.problems
    shards = _shards(files)
    listing.used.update([*shards, MANIFEST, *classes.sources])
    if missing := _missing(shards, manifest):
        problems.add("", f"shards are missing: {some(missing)}. Copy them again.")
    records: list[tuple[str, int, _Record]] = []
    indexed = files.each(lambda shard: store.index(files, shard), shards)
    for shard, found in zip(shards, indexed, strict=True):
        if isinstance(found, storage.Unreachable):
            raise found
        if isinstance(found, UserError):
            problems.record(shard, BadFile(str(found)))
            continue
        records += [(shard, number, record) for number, record in enumerate(found, 1)]
        if manifest and manifest["shards"].get(shard) != len(found):
            problems.add(shard, f"its {len(found)} records are not what {MANIFEST} lists.")

    if manifest:
        palette = tuple((red, green, blue) for red, green, blue in manifest["palette"])
        names = tuple(manifest["class_names"])
        classes = Classes(
            names, palette, MANIFEST, first_number=1, ignores=True, expected=classes.expected
        )
    else:
        classes = _foreign_classes(classes, [record for _, _, record in records])
    splits = {shard: split_within(shard) or "train" for shard in shards}
    for shard, number, record in records:
        where = f"{shard}, record {number}"
        label = NO_LABEL if record.label is None else record.label - classes.first_number
        if kind != "segmentation" and not 0 <= label < len(classes.names):
            known = f"{classes.first_number} to {len(classes.names) + classes.first_number - 1}"
            problems.add(where, f"{LABEL} is {record.label}, but the classes are {known}.")
            continue
        name = record.filename or where
        if name in store.places:  # Other writers keep only the last part of a path.
            name = f"{name} ({where})"
        store.places[name] = shard, record.offset, IMAGE
        mask = f"{name} (mask)" if record.has_mask and kind != "classification" else None
        if mask:
            store.places[mask] = shard, record.offset, MASK
        masks, split = (mask,) if mask else (), splits[shard]
        listing.entries.append(Entry(name, masks, label, record.group, split, where, record.kind))
    if kind == "defect":  # Its masks number the kinds.
        classes = Classes(("background", *manifest["kind_names"]), ignores=True)
        listing.masks_are_ours = True
    listing.store, listing.classes = store, classes
    listing.notes += manifest.get("notes", ())
    has_test = any(entry.split == "test" for entry in listing.entries)
    if manifest.get("layout") == verdicts.MVTEC.title and has_test and not files.reading.good_only:
        verdicts.split_anew(listing)


def _shards(files: Files) -> list[str]:
    return [name for name in files.others if _SHARD.match(name) or _RECORDS.search(name)]


def _missing(shards: list[str], manifest: dict[str, Any]) -> list[str]:
    if manifest:
        return sorted(set(manifest["shards"]) - set(shards))
    numbers = defaultdict(set)
    for match in filter(None, map(_SHARD.match, shards)):
        numbers[match["stem"], int(match["count"])].add(int(match["number"]))
    return [
        f"{count - len(present)} of the {count} named {stem}*"
        for (stem, count), present in numbers.items()
        if len(present) < count
    ]


def _manifest(files: Files) -> dict[str, Any]:
    if MANIFEST not in files:
        return {}
    try:
        manifest = json.loads(files.read(MANIFEST))
        if manifest["version"] > MANIFEST_VERSION:
            raise UserError(
                f"{files.path} was prepared in format {manifest['version']}, and this version "
                f"reads up to {MANIFEST_VERSION}. Upgrade towergrad, or prepare the data again."
            )
        keys = ("kind", "class_names", "palette", "notes", "shards")
        added = {"kind_names": manifest.get("kind_names", []), "layout": manifest.get("layout")}
        return {key: manifest[key] for key in keys} | added
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{files.locate(MANIFEST)} is damaged. Prepare the data again.") from error


def _summary(offset: int, features: Features) -> _Record:
    def text(key: str) -> str:
        value = features.get(key, b"")
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

    if IMAGE not in features:
        raise UserError(f"a record has {some(sorted(features), 10)} but no {IMAGE}. Add that.")
    label = features.get(LABEL)
    number = label if isinstance(label, int) else None
    name = text(SYNSET) or text(TEXT)
    return _Record(offset, number, name, text(FILENAME), text(GROUP), text(KIND), MASK in features)


def _foreign_classes(listed: Classes, records: list[_Record]) -> Classes:
    """Labels count from 1 unless one is 0. Names come from the records, else from a class list."""
    named = {
        record.label: record.class_name
        for record in records
        if record.label is not None and 0 <= record.label <= _MAX_LABEL
    }
    first = 0 if 0 in named else 1
    names = listed.names
    if first and names and names[0].lower() == "background" and named.get(1) != names[0]:
        names = names[1:]  # The convention keeps label 0 for it, and no record has that.
    names = names or tuple(str(i) for i in range(max(named, default=0) + 1 - first))
    names = tuple(named.get(i + first) or name for i, name in enumerate(names))
    notes = () if first else ("Some records have the label 0, so labels count from 0, not 1.",)
    return replace(listed, names=names, first_number=first, notes=notes)


LAYOUT = Layout(
    "tfrecords",
    _read,
    KINDS,
    "TFRecords",
    "train-00000-of-00013, validation-00000-of-00002, as `towers prepare` writes them",
    _fits,
    RECORDS,
)
