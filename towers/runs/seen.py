"""The samples that have shaped a run's weights, so that no test figure comes from them."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from towers.data.io import storage
from towers.data.scan.likeness import DETAIL, details_of, originals
from towers.data.source import Dataset, Source
from towers.data.splits.drawing import TRAINED, UNSEEN, VALIDATED
from towers.data.splits.leaks import image_keys
from towers.errors import UserError
from towers.runs import documents
from towers.runs.split_list import Row

_CHECKSUMS, _DETAILS = "seen.json", "seen_details.npy"
PICTURE = np.dtype([("detail", DETAIL), ("use", "i1")])


@dataclass(frozen=True)
class Seen:
    """Each sample has its use, TRAINED or VALIDATED."""

    checksums: dict[str, int] = field(default_factory=dict)
    pictures: np.ndarray = field(default_factory=lambda: np.zeros(0, PICTURE))
    is_whole: bool = True  # Otherwise it has only checksums.

    def uses_of(self, source: Source) -> np.ndarray:
        """For each sample, the most that was made of it or of a copy: UNSEEN at the least."""
        uses = np.array([self.checksums.get(key, UNSEEN) for key in image_keys(source)], int)
        if len(self.pictures) and len(own := details_of(source)):
            pictures = self.pictures[np.argsort(-self.pictures["use"], kind="stable")]
            found = originals(own, pictures["detail"])
            uses = np.maximum(uses, np.where(found < 0, UNSEEN, pictures["use"][found]))
        return uses

    def with_training_on(self, dataset: Dataset) -> Seen:
        uses = (dataset.train, TRAINED), (dataset.unlabelled, TRAINED), (dataset.val, VALIDATED)
        return self._with(*uses)

    def with_validation_on(self, source: Source) -> Seen:
        return replace(self._with((source, VALIDATED)), is_whole=self.is_whole)

    def _with(self, *uses: tuple[Source | None, int]) -> Seen:
        checksums, parts = dict(self.checksums), [self.pictures]
        for source, use in uses:
            if not source:
                continue
            checksums |= {k: max(use, checksums.get(k, use)) for k in image_keys(source) if k}
            own = details_of(source)
            parts.append(np.zeros(len(own), PICTURE))
            parts[-1]["detail"], parts[-1]["use"] = own, use
        return Seen(checksums, np.concatenate(parts))


def write_seen(folder: str, seen: Seen) -> None:
    np.save(content := io.BytesIO(), seen.pictures)
    with documents.writing(path := os.path.join(folder, _DETAILS)):
        storage.write_bytes(path, content.getvalue())
    validated = sorted(key for key, use in seen.checksums.items() if use == VALIDATED)
    listed = {"images": sorted(seen.checksums), "only_validated": validated}
    documents.write_json(os.path.join(folder, _CHECKSUMS), listed | {"has_details": seen.is_whole})


def read_seen(folder: str, split: Callable[[], list[Row]]) -> Seen:
    try:
        content, _ = documents.read_json(path := os.path.join(folder, _CHECKSUMS))
        checksums = dict.fromkeys(documents.typed(list[str], content["images"]), TRAINED)
        if "only_validated" not in content:
            return Seen(checksums | _only_validated(split()), is_whole=False)
        checksums |= dict.fromkeys(documents.typed(list[str], content["only_validated"]), VALIDATED)
        if not content.get("has_details"):
            return Seen(checksums, is_whole=False)
        path = os.path.join(folder, _DETAILS)
        pictures = np.lib.format.read_array(io.BytesIO(documents.read_bytes(path)))
        if pictures.dtype != PICTURE:
            raise ValueError("it holds something other than the details of pictures")
        return Seen(checksums, pictures.ravel())
    except (ValueError, KeyError) as error:
        raise UserError(
            f"{path} is damaged ({error}), and only it tells what training saw. Restore it."
        ) from None


def _only_validated(rows: list[Row]) -> dict[str, int]:
    val, train = ({row.picture for row in rows if row.split == split} for split in ("val", "train"))
    return dict.fromkeys(val - train - {""}, VALIDATED)
