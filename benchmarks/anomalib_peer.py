"""anomalib's PatchCore, for `pretrained.py`. It runs in an environment that has only anomalib.

python anomalib_peer.py train|frames SET WORK SIDE PATCHES
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# What `keep_freed_memory` sets, which glibc reads when the process starts.
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}


def train(root: Path, work: Path, side: int, patches: int) -> None:
    """Fits the memory and the threshold, and saves them, as `towers train` does."""
    from anomalib.data import Folder
    from anomalib.engine import Engine

    good = len(list((root / "train/good").iterdir()))
    model = _model(side, patches / (0.9 * good * (side // 8) ** 2))
    data = Folder(
        "parts",
        "train/good",
        root,
        num_workers=0,
        test_split_mode="none",
        val_split_mode="from_train",
        val_split_ratio=0.1,
    )
    engine = Engine(default_root_dir=work, logger=False, enable_progress_bar=False)
    engine.fit(model, datamodule=data)
    import torch

    torch.save(model.model.memory_bank, work / "memory.pt")


def frames(root: Path, work: Path, side: int, patches: int) -> None:
    """Prints each runtime's time for a decoded frame, and its AUROC."""
    import cv2
    import openvino
    import torch
    from sklearn.metrics import roc_auc_score

    model = _model(side, 1).eval()
    model.model.memory_bank = torch.load(work / "memory.pt")
    model.post_processor = None
    exported = model.to_onnx(work, input_size=(side, side))
    runtimes = {"PyTorch": torch.inference_mode()(lambda x: model(torch.from_numpy(x)).pred_score)}
    for precision in ("f32", "bf16"):
        compiled = openvino.compile_model(
            str(exported), "CPU", {"INFERENCE_PRECISION_HINT": precision}
        )
        runtimes[f"OpenVINO {precision}"] = lambda x, own=compiled: own(x)["pred_score"]
    files, found = sorted(root.glob("test/*/*")), {}
    pictures = [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in files]
    for name, run in runtimes.items():
        scores, seconds = [], []
        for picture in pictures:
            start = time.perf_counter()
            small = cv2.resize(picture, (side, side), interpolation=cv2.INTER_AREA)
            scores.append(run(small.transpose(2, 0, 1)[None].astype("float32") / 255).item())
            seconds.append(time.perf_counter() - start)
        auroc = roc_auc_score([path.parent.name != "good" for path in files], scores)
        found[name] = {"ms": round(1000 * statistics.median(seconds), 1), "auroc": round(auroc, 4)}
    print(json.dumps(found | {"patches": len(model.model.memory_bank)}))


def _model(side: int, share: float) -> Any:
    from anomalib.models import Patchcore

    before = Patchcore.configure_pre_processor((side, side))
    return Patchcore(
        "resnet18",
        coreset_sampling_ratio=share,
        pre_processor=before,
        visualizer=False,
        evaluator=False,
    )


if __name__ == "__main__":
    command, root, work, *numbers = sys.argv[1:]
    {"train": train, "frames": frames}[command](Path(root), Path(work), *map(int, numbers))
