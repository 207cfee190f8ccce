"""Whether an update finds a kind of defect that comes late, and the report finds wrong labels.

    python benchmarks/second_week.py late BOTTLE WORK [--pretrained X]
    python benchmarks/second_week.py planted MAGNETIC_TILE_CSV WORK [--pretrained X]

BOTTLE is MVTec's unpacked folder. The CSV lies beside the pictures that it lists.
"""

from __future__ import annotations

import argparse
import csv
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import towers
from towers.cli.main import main as command

_LATE, _PLANTED = "contamination", 10


def late(root: Path, work: Path, pretrained: str) -> None:
    """Every second defect of each kind may train, and the others judge with MVTec's good ones."""

    def copy(kind: str, folder: str, chosen: slice, split: str = "test") -> None:
        for path in sorted(root.glob(f"{split}/{kind}/*"))[chosen]:
            masks = [("masks", mask) for mask in root.glob(f"ground_truth/{kind}/{path.stem}*")]
            for name, file in [(kind, path), *masks]:
                (target := work / folder / name).mkdir(parents=True, exist_ok=True)
                shutil.copy(file, target / f"{kind}{path.stem}{file.suffix}")

    copy("good", "parts", slice(None), "train")
    copy("good", "audit", slice(None))
    for kind in ("broken_large", "broken_small", _LATE):
        copy(kind, "audit", slice(1, None, 2))
        copy(kind, "parts", slice(0, 0 if kind == _LATE else None, 2))
    towers.train("segdecnet", work / "parts", model_dir=work / "first", pretrained=pretrained)
    copy(_LATE, "parts", slice(0, None, 2))
    towers.train(data=work / "parts", model_dir=work / "second", init_from=work / "first")
    command(["compare", f"{work}/first", f"{work}/second", f"--data_dir={work}/audit"])


def planted(listed: Path, work: Path, pretrained: str) -> None:
    """Five training defects are called good, and five good pictures defective."""
    with open(listed, newline="") as file:
        rows: list[dict[str, Any]] = list(csv.DictReader(file))
    rng, wrong = np.random.default_rng(0), []
    train = [row for row in rows if row["split"] == "train"]
    sides = [
        [row for row in train if ("MT_Free" in row["image"]) == good] for good in (True, False)
    ]
    for own, others in (sides, sides[::-1]):
        for index in rng.choice(len(own), _PLANTED // 2, replace=False):
            wrong.append((own[index], others[rng.integers(len(others))]["kind"]))
    for row in rows:
        row["label"] = int("MT_Free" not in row["image"])
    for row, kind in wrong:
        row.update(label=1 - row["label"], kind=kind, mask="")
    with open(path := listed.with_name("planted.csv"), "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    towers.train("segdecnet", path, model_dir=work, pretrained=pretrained)
    page = Path(towers.evaluate(work, report=True)["report"]).read_text()
    named = re.findall("<h3>(.*)</h3>", page.partition("Training labels to check")[2])[:20]
    places = sorted(named.index(row["image"]) + 1 for row, _ in wrong if row["image"] in named)
    print(f"{len(places)} of {_PLANTED} planted labels are among the first twenty, at {places}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=("late", "planted"))
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pretrained", default="auto")
    flags = parser.parse_args()
    {"late": late, "planted": planted}[flags.work](flags.data, flags.folder, flags.pretrained)
