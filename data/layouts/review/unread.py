"""Tells of each unread file whether it could speak of the images, and what to do about it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from towers.data.io.files import MAX_TEXT_BYTES, Files
from towers.data.io.images import IMAGE_SUFFIXES
from towers.data.io.lists import Row, keyword
from towers.data.io.storage import Unreachable
from towers.data.layouts.annotations.finding import namesakes
from towers.data.layouts.columns import RESULTS
from towers.data.layouts.folders import split_named, split_within, stem_of
from towers.data.layouts.formats import Format, content_of, format_of
from towers.data.layouts.locating import nearest
from towers.data.layouts.pairing import is_photo, marks_anything
from towers.data.layouts.review.side_tables import (
    Samples,
    SideTable,
    is_label_heading,
    read_side_table,
)
from towers.data.layouts.tables import rows_in
from towers.errors import UserError

# Code, documents, caches, models, videos, and what cameras save beside a photo.
_NEVER_LABELS = (
    *(".py", ".pyc", ".ipynb", ".m", ".sh", ".bat", ".js", ".c", ".cpp", ".h", ".toml", ".cfg"),
    *(".md", ".rst", ".pdf", ".html", ".docx", ".pptx", ".bib", ".cff", ".log", ".cache"),
    *(".pt", ".pth", ".onnx", ".ckpt", ".mp4", ".avi", ".mov", ".mkv"),
    *(".xmp", ".aae", ".exif", ".cr2", ".nef", ".arw", ".dng", ".raw", ".heic", ".md5", ".sha256"),
)
_ARRAYS = {
    **{".mat": "MATLAB's arrays", ".npy": "a NumPy array", ".npz": "NumPy arrays"},
    **{
        ".h5": "HDF5",
        ".hdf5": "HDF5",
        ".nii": "NIfTI",
        ".nrrd": "NRRD",
        ".roi": "ImageJ's regions",
    },
    **{".pkl": "a pickle", ".pickle": "a pickle"},
}
_SHEETS = {".xlsx": "an Excel workbook", ".xls": "an Excel workbook", ".ods": "a spreadsheet"}
_SHEETS |= {".parquet": "a Parquet table"}
_PACKED = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar", ".db", ".sqlite")
_LABEL_NAME = re.compile(
    r"label|annot|mask|truth|split|verdict|(?<![a-z])gt(?![a-z])", re.IGNORECASE
)
_RUN_FILES = ("run.json", "predictions.csv", "crossval.csv")  # Their folders hold our results.
_LABEL_WORDS = re.compile(
    r"label|annot|class|categor|defect|verdict|anomal|bbox|bndbox|boxes|polygon|points|regions|mask"
    r"|ground.?truth|split|(?<![a-z])(gt|ng|nok|ok|good|bad|train|test|targets?)(?![a-z])",
    re.IGNORECASE,
)
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_IMAGE_NAME = re.compile(rf"""(?<![^"'<>=,;|:\n])[^"'<>=,;|:\n]{{1,300}}?(?i:{_SUFFIX})\b""")
_AS_A_LIST = "Save it beside the images' folders as a CSV whose header has image and label."


@dataclass(frozen=True)
class Unread:
    cause: str = ""  # Why it stops the command, with the remedy. Empty if it does not.
    format: Format | None = None
    table: SideTable = field(default_factory=SideTable)


def candidates(files: Files, used: set[str]) -> list[str]:
    results = [n.rpartition("/") for n in files.others if n.endswith(_RUN_FILES)]
    ours = tuple(f"{folder}/" for folder, _, file in results if folder and file in _RUN_FILES)
    names = [n for n in files.others if n not in used and not n.lower().endswith(_NEVER_LABELS)]
    return [name for name in names if not (name.startswith(ours) or RESULTS.search(name))]


def judge(name: str, samples: Samples) -> Unread:
    files, suffix = samples.files, posixpath.splitext(name)[1].lower()
    alike = namesakes(files, name)
    own = [samples.entries[image] for image in alike if image in samples.entries]
    if alike and not own and not split_named(stem_of(name)):
        return Unread()  # Its image is no sample.
    if suffix in _PACKED:
        return Unread(_on_packed(name, samples))
    if suffix in _ARRAYS or suffix in _SHEETS:
        are_masked = [bool(entry.masks or (entry.drawing and entry.where)) for entry in own]
        return Unread(_on_binary(name, suffix, samples, are_masked))
    if rival := _other_class_list(name, samples):
        return Unread(f"it names other classes than {rival}. Number them alike in both folders.")
    if found := format_of(files, name):
        if found.suffix == ".png" and is_photo(files, name):
            return Unread()
        is_drawn = own and all(marks_anything(files, entry.masks) for entry in own)
        return Unread("" if is_drawn else _on_format(name, found, bool(own), samples), found)
    content = content_of(files, name)
    if not content.strip(b"{}[] \t\r\n"):
        return Unread(_on_empty(name, suffix, bool(own)))
    if own and not split_named(stem_of(name)):
        is_presumed = any(entry.image in samples.listing.presumed for entry in own)
        return Unread(_on_sidecar(content.decode("latin-1"), is_presumed))
    try:
        return _on_text(name, content, samples)
    except Unreachable:
        raise
    except UserError as error:
        is_list = suffix in (".csv", ".tsv", ".jsonl") or _LABEL_WORDS.search(stem_of(name))
        return Unread(f"it may be a list of labels, but {error}" if is_list else "")


def _on_packed(name: str, samples: Samples) -> str:
    bare = re.sub(r"(\.tar)?\.\w+$", "", name)
    if not (samples.listing.presumed and _LABEL_NAME.search(stem_of(name))):
        return ""
    is_unpacked = any(
        other == bare or other.startswith(f"{bare}/") for other in samples.files.names
    )
    return "" if is_unpacked else "it may hold labels. Unpack it, or export them as COCO."


def _other_class_list(name: str, samples: Samples) -> str:
    """The one that was read, if this one in another folder at the same depth differs from it."""
    files, file = samples.files, posixpath.basename(name)
    if not re.search(r"class|\.names$|labelmap|^labels\.txt$", file):
        return ""
    listing = samples.listing
    twins = (n for n in (*listing.used, *listing.classes.sources) if n.endswith(f"/{file}"))
    twins = (twin for twin in twins if twin.count("/") == name.count("/"))
    return next(
        (twin for twin in twins if files.text(twin).split() != files.text(name).split()), ""
    )


def _on_binary(name: str, suffix: str, samples: Samples, are_masked: Sequence[bool]) -> str:
    is_named = _LABEL_NAME.search(name) or split_named(stem_of(name))
    if suffix in _SHEETS:
        may_label = is_named or samples.listing.presumed
        return f"{_SHEETS[suffix]}, which no layout reads. {_AS_A_LIST}" if may_label else ""
    if not all(are_masked) if are_masked else is_named:
        return (
            f"{_ARRAYS[suffix]}, which no layout reads. Save masks as masks/NAME.png, and labels "
            "as a CSV whose header has image and label."
        )
    return ""


def _on_format(name: str, found: Format, is_sidecar: bool, samples: Samples) -> str:
    if not found.layout:
        return found.remedy and f"{found.title}, which no layout reads. {found.remedy}"
    is_apart = not (is_sidecar or _LABEL_NAME.search(name) or samples.listing.presumed)
    if found.layout == "yolo" and is_apart:
        return ""  # Any row of numbers may look so.
    if not name.lower().endswith((found.suffix, ".yml", ".tsv")):
        return f"{found.title}, under another suffix. End its name in {found.suffix}."
    if found.suffix == ".yaml":
        return ""  # Its label files speak for themselves.
    if samples.listing.kind == "classification":
        return f"{found.title}, which marks defects or regions. Give --model segdecnet or unet."
    if is_sidecar:
        return f"{found.title}, beside labels of another kind. Keep one kind."
    return f"{found.title}, of no image here. Name it after its image, or add its images."


def _on_empty(name: str, suffix: str, is_sidecar: bool) -> str:
    is_document = suffix in (".json", ".jsonl", ".xml", ".yaml", ".yml", ".csv", ".names")
    is_meant = is_document or (suffix == ".txt" and _LABEL_WORDS.search(stem_of(name)))
    is_harmless = is_sidecar or split_named(stem_of(name)) or "imagesets/" in name.lower()
    return "it is empty. Export or copy it again." if is_meant and not is_harmless else ""


def _on_sidecar(text: str, is_presumed: bool) -> str:
    """Beside a sure label, a camera's data is harmless. A caption always is."""
    is_caption = re.fullmatch(r"[A-Za-z][\w ,.'-]* [\w ,.'-]*\s*", text[:2000])
    are_numbers = not re.search(r"[A-Za-z]{2}", text)
    if (
        _LABEL_WORDS.search(_IMAGE_NAME.sub("", text))
        or are_numbers
        or (is_presumed and not is_caption)
    ):
        return "it is called like an image, in a format that no layout reads. Export it as COCO."
    return ""


def _on_text(name: str, content: bytes, samples: Samples) -> Unread:
    files, presumed = samples.files, samples.listing.presumed
    if files.size(name) > MAX_TEXT_BYTES or re.search(rb"[\x01-\x08]", content[:1000]):
        return Unread()
    is_yaml = name.lower().endswith((".yaml", ".yml"))
    if name.lower().endswith(".jsonl") or not (is_yaml or content[:1] in b"{[<"):
        rows = rows_in(files, name)
        table = read_side_table(rows, samples)
        return Unread(_on_table(name, table, rows, samples), table=table)
    text = files.text(name)
    cells = {*_IMAGE_NAME.findall(text), *re.findall(r'"([^"\n]*[^\d"\n][^"\n]*)"\s*:', text)}
    named = {image for cell in cells for image in samples.called(cell.strip("- "), name)}
    has_words = _LABEL_WORDS.search(f"{stem_of(name)} {_IMAGE_NAME.sub('', text)}")
    if named and (has_words or named & presumed):
        return Unread(f"it names images, in a format that no layout reads. {_AS_A_LIST}")
    return Unread()


def _on_table(name: str, table: SideTable, rows: Sequence[Row], samples: Samples) -> str:
    presumed, stem = samples.listing.presumed, stem_of(name)
    if table.dissent:
        return f"it lists images, and {table.dissent} may hold other labels. {_AS_A_LIST}"
    if table.is_bare:
        is_known = split_named(stem) or "trainval" in keyword(stem) or "imagesets/" in name.lower()
        is_marked = table.images & presumed or _LABEL_WORDS.search(stem) or split_within(stem)
        if is_marked and not is_known and len(table.images) < len(samples.entries):
            return (
                "it picks out some images, and its name does not tell why. Call it train.txt, "
                "val.txt or test.txt, or sort those images into a folder."
            )
    is_headed = (
        len(rows) > 1 and len(rows[0].cells) > 1 and any(map(is_label_heading, rows[0].cells))
    )
    is_of_classes = "class" in stem or len(rows) < len(presumed) / 2
    if not table.images and is_headed and presumed and not is_of_classes:
        return (
            f"it has labels, but names no image here. The nearest to {rows[1].cells[0]!r:.60} is "
            f"{nearest(samples.files, rows[1].cells[0])}. Write the names as the files have them."
        )
    return ""
