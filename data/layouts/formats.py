"""Tells the format of a file by what it holds, also of formats that no layout reads."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass

from towers.data.io.files import MAX_TEXT_BYTES, Files
from towers.data.io.problems import BadFile

_HEAD = 1 << 16
_MOST_SNIFFED = 50
_OPENINGS = {".json": b"{[", ".jsonl": b"{", ".xml": b"<"}
_TO_COCO = "Export the annotations as COCO."


@dataclass(frozen=True)
class Format:
    """Its files hold all `marks`, and start as `start` says. They need not be whole, or UTF-8."""

    title: str
    suffix: str
    marks: str = ""  # Between spaces.
    start: str = ""
    layout: str = ""  # That reads it.
    remedy: str = _TO_COCO  # Where none does. Empty if such a file labels nothing.

    def fits(self, content: bytes) -> bool:
        return (
            content[:1] in _OPENINGS.get(self.suffix, content[:1])
            and bool(re.match(self.start.encode(), content[:_HEAD], re.IGNORECASE))
            and all(mark.encode() in content for mark in self.marks.split())
        )


_NUMBER = r"-?[\d.][\d.,]*+(e-?\d+)?"
_IN_THE_HEADER = r"[^\n]{0,500}?"
# The first that fits counts.
FORMATS = (
    Format("LabelMe's JSON", ".json", '"shapes" "imagePath"', layout="labelme"),
    Format("Label Studio's JSON", ".json", '"data" "annotations" "result"', layout="label_studio"),
    Format("Label Studio's JSON", ".json", '"data" "completions" "result"', layout="label_studio"),
    Format("VIA's JSON", ".json", '"filename" "regions"', layout="via"),
    Format("COCO's JSON", ".json", '"images" "file_name"', layout="coco"),
    Format("COCO's JSON", ".json", '"images" "annotations" "categories"', layout="coco"),
    Format("Supervisely's JSON", ".json", '"objects" "size" "tags"', layout="supervisely"),
    Format("Supervisely's JSON", ".json", '"objects" "classTitle"', layout="supervisely"),
    Format("Hugging Face's boxes", ".jsonl", '"file_name" "objects"', layout="hf_objects"),
    Format("a model's detections", ".json", '"image_id" "score"', start=r"\[", remedy=""),
    Format("Label Studio's JSON-MIN", ".json", '"annotation_id"', remedy="Export it as JSON."),
    Format("VIA 3's JSON", ".json", '"vid_list" "metadata"'),
    Format("Datumaro's JSON", ".json", '"items" "categories"'),
    Format("CreateML's JSON", ".json", '"annotations" "coordinates"'),
    Format("Cityscapes' polygons", ".json", '"imgHeight" "objects"'),
    Format("VoTT's JSON", ".json", '"asset" "regions"'),
    Format("Darwin's JSON", ".json", '"item" "slots" "annotations"'),
    Format("Labelbox's JSON", ".json", '"data_row" "projects"'),
    Format("SageMaker's manifest", ".jsonl", '"source-ref"'),
    Format("GeoJSON", ".json", '"features" "geometry"'),
    Format("CVAT's XML for video", ".xml", "<annotations <track", remedy="Export it for images."),
    Format("CVAT's XML", ".xml", "<annotations <image", layout="cvat_xml"),
    Format("LabelMe's old XML", ".xml", "<annotation <polygon <pt>"),
    Format("Pascal VOC's XML", ".xml", "<annotation <bndbox", layout="voc"),
    Format(
        "run-length masks", ".csv", start=rf"{_IN_THE_HEADER}encoded[_ ]?pixels", layout="rle_csv"
    ),
    Format("VIA's CSV", ".csv", "region_shape_attributes", remedy="Export it as JSON."),
    Format("a table of boxes", ".csv", start=rf"{_IN_THE_HEADER}\b(x_?min|x1|bbox\w*)\b"),
    Format("a table of boxes", ".csv", start=r"[^\n]+\.(jpe?g|png|bmp)([ ,;]+\d[\d.]*+){4}"),
    Format("DOTA's oriented boxes", ".txt", start=rf"(\w+:.*\s+)*({_NUMBER}[ \t]+){{8}}[^\d\s.-]"),
    Format("KITTI's boxes", ".txt", start=rf"[a-z]\S*([ \t]+{_NUMBER}){{14}}"),
    Format("YOLO's labels", ".txt", start=rf"\d+(\.0*)?([ \t,;]+{_NUMBER}){{4}}", layout="yolo"),
    Format("a model's definition", ".yaml", "nc: backbone:", remedy=""),
    Format("YOLO's settings", ".yaml", start=r"(?s)(.*\n)?\s*(names|nc)\s*:", layout="yolo"),
    Format("a mask", ".png", start=r"\x89PNG|\xff\xd8\xff|II\*|MM\*", remedy="Give it its suffix."),
)


def content_of(files: Files, name: str) -> bytes:
    """Without the zeros of UTF-16, and without a byte order mark. Of a table, only the start."""
    with suppress(BadFile):
        content = files.head(name, _HEAD)
        if len(content) == _HEAD and _bare(content)[:1] in b"{[<":
            content = files.read(name) if files.size(name) <= MAX_TEXT_BYTES else content
        return _bare(content)
    return b""


def _bare(content: bytes) -> bytes:
    text = content.replace(b"\0", b"")
    return re.sub(rb"\A(\xef\xbb\xbf|\xff\xfe|\xfe\xff|\s)+", b"", text)


def format_of(files: Files, name: str) -> Format | None:
    found = files.once(_remembered)
    if name not in found:
        content = content_of(files, name)
        found[name] = next((one for one in FORMATS if content and one.fits(content)), None)
    return found[name]


def _remembered(files: Files) -> dict[str, Format | None]:
    return {}


def layout_of(files: Files, name: str) -> str:
    """The name of the layout that reads this file, if any does."""
    return found.layout if (found := format_of(files, name)) else ""


def first_for(files: Files, layout: str, names: list[str]) -> str:
    """The first of a few files, spread over all, that this layout reads."""
    sniffed = names[:: len(names) // _MOST_SNIFFED + 1]
    return next((name for name in sniffed if layout_of(files, name) == layout), "")
