"""What `towers data` tells of a data set. Imports no TensorFlow."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from towers.data.io.pixels import joined
from towers.data.scan.sizes import measure_sizes
from towers.data.source import Dataset, Source
from towers.data.splits.leaks import image_keys
from towers.data.splits.pooling import pooled


def describe(dataset: Dataset, kind: str) -> dict[str, Any]:
    whole, found = pooled(dataset), dataset.findings
    sizes = measure_sizes(whole, most=500 if kind == "defect" else 24)
    known = [whole.known(index) for index in range(len(whole))]
    spans = [one.extremes for one in known if one.extremes]
    scale = dataset.pixel_scale
    defects = {"area": sizes.areas, "length": sizes.lengths, "width": sizes.widths}
    return {
        "data": dataset.name,
        "kind": kind,
        "layout": found.layout if found else dataset.layout,
        "layout_title": dataset.layout,
        "reason": found.reason if found else "",
        "classes": list(dataset.class_names),
        "kinds": list(dataset.kind_names),
        "splits": {name: _split(source, dataset, kind) for name, source in dataset.splits.items()},
        "images": {
            "height": _spread(sizes.images[:, 0]),
            "width": _spread(sizes.images[:, 1]),
            "channels": whole.channels,
            "types": dict(Counter(one.pixel_type or "uint8" for one in known)),
            "values": list(joined(spans)) if spans else [0, 255],
        },
        "value_range": list(scale.value_range) if scale and scale.value_range else None,
        "defects": {"measured": len(sizes.areas)} | {k: _spread(v) for k, v in defects.items()}
        if kind == "defect" and len(sizes.areas)
        else None,
        "duplicates": _duplicates(whole),
        "unused": list(found.unused) if found else [],
        "skipped": list(found.skipped) if found else [],
        "notes": list(dataset.notes),
    }


def _split(source: Source, dataset: Dataset, kind: str) -> dict[str, Any]:
    """For segmentation, a class counts the images that show it."""
    known = [source.known(index) for index in range(len(source))]
    classes = Counter([*source.labels.tolist(), *(c for one in known for c in one.classes)])
    kinds = Counter(one.kind for one in known)
    masks = sum(one.has_mask for one in known)
    if dataset.findings is None and kind != "classification":  # Drawn, or from a model's reader.
        masks = sum(not source.lacks_mask(index) for index in range(len(source)))
    return {
        "samples": len(source),
        "masks": masks,
        "groups": len(set(source.groups)),
        "by_class": {name: classes[index] for index, name in enumerate(dataset.class_names)},
        "by_kind": {name: kinds[index] for index, name in enumerate(dataset.kind_names)},
    }


def _spread(values: np.ndarray) -> dict[str, int]:
    least, median, most = (round(float(value)) for value in np.quantile(values, [0, 0.5, 1]))
    return {"least": least, "median": median, "most": most}


def _duplicates(source: Source) -> list[list[str]]:
    names = defaultdict(list)
    for name, key in zip(source.names, image_keys(source), strict=True):
        names[key].append(name)
    return [copies for key, copies in names.items() if key and len(copies) > 1]
