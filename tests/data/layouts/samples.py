"""A clean sample of each layout: twelve photos, of which the odd ones have the same pit."""

import base64
import json
import zlib

import numpy as np
from PIL import Image

from tests.data.making import encode

SIZE = (40, 50)
PIT = np.zeros(SIZE, np.uint8)
PIT[10:30, 5:25] = 1
CORNERS = [[5, 10], [25, 10], [25, 30], [5, 30]]
PARTS = {f"part{n:02}": n % 2 for n in range(12)}


def photo(seed):
    return encode(np.random.default_rng(seed).integers(0, 256, SIZE, np.uint8))


def photos(form="images/{name}.png"):
    return {
        form.format(name=name, verdict=("good", "defect")[bad]): photo(seed)
        for seed, (name, bad) in enumerate(PARTS.items())
    }


def each(form, content, only_defects=False):
    parts = [(name, bad) for name, bad in PARTS.items() if bad or not only_defects]
    return {form.format(name): content(name, bad) for name, bad in parts}


def mask(name, bad):
    return encode(PIT * np.uint8(255 * bad))


def coco():
    images = [{"id": name, "file_name": f"{name}.png"} for name in PARTS]
    box = {"category_id": 1, "bbox": [5, 10, 20, 20]}
    marks = [{"image_id": name, **box} for name, bad in PARTS.items() if bad]
    categories = [{"id": 1, "name": "pit"}]
    return json.dumps({"images": images, "annotations": marks, "categories": categories})


def yolo(name, bad):
    return "0 .3 .5 .4 .5\n" * bad


def labelme(name, bad):
    shape = {"label": "pit", "shape_type": "rectangle", "points": [[5, 10], [24, 29]]}
    return json.dumps({"shapes": [shape] * bad, "imagePath": f"{name}.png"})


def voc(name, bad):
    sides = "<xmin>6</xmin><ymin>11</ymin><xmax>25</xmax><ymax>30</ymax>"
    box = f"<object><name>pit</name><bndbox>{sides}</bndbox></object>"
    return f"<annotation><filename>{name}.png</filename>{box * bad}</annotation>"


def cvat(shape='<polygon label="pit" points="5,10;25,10;25,30;5,30"/>', blank=""):
    rows = (
        f'<image name="{name}.png" width="50" height="40">{shape if bad else blank}</image>'
        for name, bad in PARTS.items()
    )
    return f"<annotations><version>1.1</version>{''.join(rows)}</annotations>"


def via(**shape):
    shape = shape or {"name": "rect", "x": 5, "y": 10, "width": 20, "height": 20}
    region = {"shape_attributes": shape, "region_attributes": {"seen": "day", "type": "pit"}}
    return {n: {"filename": f"{n}.png", "regions": [region] * bad} for n, bad in PARTS.items()}


def label_studio(*values, url="/data/upload/3/0a1b2c3d-{}.png", blank=()):
    values = values or [{"x": 10, "y": 25, "width": 40, "height": 50, "rectanglelabels": ["pit"]}]
    region = {"id": "r", "type": "labels", "original_width": 50, "original_height": 40}
    return [
        {
            "id": name,
            "data": {"image": url.format(name)},
            "annotations": [
                {"result": [region | {"value": v} for v in (values if bad else blank)]}
            ],
        }
        for name, bad in PARTS.items()
    ]


def supervisely(**shape):
    shape = shape or {"geometryType": "rectangle", "points": {"exterior": [[5, 10], [24, 29]]}}
    whole = {"tags": [], "size": {"height": 40, "width": 50}}
    pit = {"classTitle": "pit", **shape}
    files = each("ds/ann/{}.png.json", lambda _, bad: json.dumps(whole | {"objects": [pit] * bad}))
    return files | photos("ds/img/{name}.png") | {"meta.json": '{"classes": [], "tags": []}'}


def supervisely_bitmap(pixels):
    image = Image.fromarray(pixels)
    image.putpalette([0, 0, 0, 255, 255, 255])
    return base64.b64encode(zlib.compress(encode(image, transparency=0))).decode()


def lines(row, header=None):
    rows = [row(name, bad) for name, bad in PARTS.items()]
    return "\n".join([header, *rows] if header else rows)


def jsonl(row):
    return lines(lambda name, bad: json.dumps({"file_name": f"{name}.png", **row(bad)}))


def boxes(bad):
    return {"objects": {"bbox": [[5, 10, 20, 20]] * bad, "category": ["pit"] * bad}}


SORTED = photos("{verdict}/{name}.png")
SAMPLES = {
    "good_defect": SORTED | each("masks/{}.png", mask, only_defects=True),
    "mvtec": {
        n.replace("defect/", "test/pit/").replace("good/", "train/good/"): c
        for n, c in SORTED.items()
    }
    | each("ground_truth/pit/{}_mask.png", mask, only_defects=True),
    "mask_folders": photos() | each("masks/{}.png", mask),
    "masks_beside": photos("{name}.png") | each("{}_mask.png", mask),
    "csv": photos() | {"parts.csv": lines(lambda n, bad: f"{n}.png,{bad}", "image,label")},
    "lists": {"test/x.png": photo(99)}
    | photos("train/{name}.png")
    | {"train/metadata.jsonl": jsonl(lambda bad: {"label": bad})},
    "coco": photos() | {"annotations.json": coco()},
    "yolo": photos() | each("labels/{}.txt", yolo) | {"data.yaml": "names: [pit]"},
    "labelme": photos("{name}.png") | each("{}.json", labelme),
    "voc": photos("JPEGImages/{name}.png") | each("Annotations/{}.xml", voc),
    "cvat": photos("JPEGImages/{name}.png")
    | each(
        "SegmentationClass/{}.png",
        lambda _, bad: encode(np.dstack([PIT * 128 * bad, 0 * PIT, 0 * PIT])),
    )
    | {"labelmap.txt": "background:0,0,0::\npit:128,0,0::"},
    "cvat_xml": photos() | {"annotations.xml": cvat()},
    "via": photos() | {"via_region_data.json": json.dumps(via())},
    "label_studio": photos() | {"project-3.json": json.dumps(label_studio())},
    "supervisely": supervisely(),
    "hf_objects": photos("{name}.png") | {"metadata.jsonl": jsonl(boxes)},
    "rle_csv": photos()
    | {
        "train.csv": lines(
            lambda n, bad: (
                f"{n}.png,1," + " ".join(f"{40 * x + 11} 20" for x in range(5, 25)) * bad
            ),
            "ImageId,ClassId,EncodedPixels",
        )
    },
}
