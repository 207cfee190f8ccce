"""Writes predicted regions for a labelling tool, beside copies of their pictures."""

from __future__ import annotations

import json
import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from towers.data.adapters.unlabelled import ImageFile
from towers.data.geometry.frames import Frame
from towers.data.io import storage
from towers.data.io.images import decode_pixels, encode_png, opened
from towers.data.io.writing import created
from towers.data.source import Sample
from towers.errors import UserError
from towers.inference.prediction_folder import ANNOTATIONS, PredictionFolder, distinct_stems

_BOX = ("x", "y", "width", "height")
_ORIGIN = "Model-labelled by towergrad"


class _Patch(NamedTuple):
    region: Mapping[str, Any]  # Its row of defects.csv.
    corner: np.ndarray
    pixels: np.ndarray  # True inside it, from that corner on.


class Annotator(ABC):
    """All pictures lie in one folder, since the names of subfolders would be read as labels."""

    def __init__(self, folder: PredictionFolder, files: Sequence[ImageFile]) -> None:
        self._folder = folder
        stems = distinct_stems(file.name.replace("/", "_") for file in files)
        self._stems = dict(zip((file.name for file in files), stems, strict=True))

    def add(
        self, file: ImageFile, prediction: Sample, regions: Sequence[Mapping[str, Any]]
    ) -> None:
        """Safe on many threads."""
        content, suffix = _as_tools_show_it(file)
        self._write(name := self._stems[file.name] + suffix, content)
        frame = Frame.of(prediction)
        self._note(name, frame.size, _patches(frame.blocky(prediction["region_cells"]), regions))

    @abstractmethod
    def _note(self, image: str, size: tuple[int, int], patches: list[_Patch]) -> None: ...

    def finish(self) -> str:
        """Returns its folder."""
        return os.path.join(self._folder.path, ANNOTATIONS)

    def _write(self, name: str, content: bytes | dict[str, Any]) -> None:
        with created(os.path.join(self._folder.path, ANNOTATIONS, name)) as file:
            file.write(content if isinstance(content, bytes) else json.dumps(content).encode())


class LabelMe(Annotator):
    def _note(self, image: str, size: tuple[int, int], patches: list[_Patch]) -> None:
        shapes = [
            {
                "label": patch.region["kind"],
                # LabelMe's points are pixels, and a polygon has at least three.
                "points": np.resize(points, (max(len(points), 3), 2)).tolist(),
                "group_id": None,
                "description": f"{_ORIGIN}, score {patch.region['score']:.3f}",
                "shape_type": "polygon",
                "flags": {},
            }
            for patch in patches
            for points in [_outline(patch.pixels) + patch.corner]
        ]
        about = {
            "imagePath": image,
            "imageData": None,
            "imageHeight": size[0],
            "imageWidth": size[1],
        }
        document: dict[str, Any] = {"version": "5.0.0", "flags": {}, "shapes": shapes, **about}
        self._write(f"{posixpath.splitext(image)[0]}.json", document)


class Coco(Annotator):
    def __init__(self, folder: PredictionFolder, files: Sequence[ImageFile]) -> None:
        super().__init__(folder, files)
        self._pictures: dict[str, tuple[tuple[int, int], list[tuple[str, dict[str, Any]]]]] = {}

    def _note(self, image: str, size: tuple[int, int], patches: list[_Patch]) -> None:
        marks = []
        for region, corner, pixels in patches:
            # COCO's points are the corners of pixels, which a picture of twice the size shows.
            points = (_outline(pixels.repeat(2, 0).repeat(2, 1)) + 1) // 2 + corner
            points = points[(points != np.roll(points, 1, 0)).any(1)]
            box = [*corner.tolist(), *pixels.shape[::-1]]
            mark = {"segmentation": [points.ravel().tolist()], "bbox": box, "iscrowd": 0}
            mark |= {"area": int(pixels.sum()), "score": float(region["score"])}
            marks.append((region["kind"], mark))
        self._pictures[image] = size, marks

    def finish(self) -> str:
        kinds = sorted({kind for _, marks in self._pictures.values() for kind, _ in marks})
        images, annotations = [], list[dict[str, Any]]()
        for number, (name, (size, marks)) in enumerate(sorted(self._pictures.items()), 1):
            images.append({"id": number, "file_name": name, "height": size[0], "width": size[1]})
            for kind, mark in marks:
                ids = {"image_id": number, "category_id": kinds.index(kind) + 1}
                annotations.append({"id": len(annotations) + 1, **ids, **mark})
        categories = [{"id": n, "name": kind} for n, kind in enumerate(kinds or ["defect"], 1)]
        document: dict[str, Any] = {
            "info": {"description": _ORIGIN},
            "licenses": [],
            "categories": categories,
        }
        self._write("annotations.json", document | {"images": images, "annotations": annotations})
        return super().finish()


ANNOTATORS: Mapping[str, type[Annotator]] = {"coco": Coco, "labelme": LabelMe}


def refuse_among_data(output_dir: str, data: Sequence[str | os.PathLike[str] | None]) -> None:
    """There, a later training would take the model's guesses for the truth."""
    advice = (
        "Give --output_dir a new folder elsewhere, so that guesses stay apart from your labels."
    )
    if storage.is_folder(output_dir) and storage.children(output_dir):
        raise UserError(f"{output_dir} is not empty. {advice}")
    for path in (os.fspath(each) for each in data if each):
        if _whole(output_dir).startswith(_whole(path)):
            raise UserError(f"{output_dir} lies inside {path}. {advice}")


def _whole(path: str) -> str:
    return os.path.join(
        path if storage.is_url(path) else os.path.realpath(os.path.expanduser(path)), ""
    )


def _as_tools_show_it(file: ImageFile) -> tuple[bytes, str]:
    """A copy and its suffix. Tools disagree on a picture that is stored turned, so none is."""
    content, suffix = file.content(), posixpath.splitext(file.name)[1]
    if suffix.lower() in (".tif", ".tiff"):
        return content, suffix
    with opened(content) as (_, header):
        is_turned = header.orientation != 1
    return (encode_png(decode_pixels(content)), ".png") if is_turned else (content, suffix)


def _patches(marked: np.ndarray, regions: Sequence[Mapping[str, Any]]) -> list[_Patch]:
    """Each connected patch, with the region whose box is most like its own."""
    _, numbers, stats, _ = cv2.connectedComponentsWithStats(marked.astype(np.uint8))
    boxes, patches = np.array([[region[name] for name in _BOX] for region in regions]), []
    for number, (x, y, width, height) in enumerate(stats[1:, :4].tolist(), 1):
        nearest = np.abs(boxes - (x, y, width, height)).sum(1).argmin()
        pixels = numbers[y : y + height, x : x + width] == number
        patches.append(_Patch(regions[nearest], np.array([x, y]), pixels))
    return patches


def _outline(pixels: np.ndarray) -> np.ndarray:
    """The pixels at which a patch's outer edge turns, as x and y."""
    outlines, _ = cv2.findContours(
        pixels.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )
    return np.asarray(outlines[0][:, 0])
