"""towergrad beside its peers on this machine's CPU. Run it on an idle machine.

Each row is the peer's median time over ours. It exits 1 if a row misses its target.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import sys
from dataclasses import dataclass, replace
from typing import Any

from timing import Work, time_in_turns

_SMALL, _LARGE = (640, 256, 1), (1280, 512, 1)
_DIGITS, _PHOTOS = (28, 28, 1), (64, 64, 3)
_YARDSTICK = Work("matrix_product:make_product", {}, calls=3)


@dataclass(frozen=True)
class Row:
    ours: Work
    peer: Work | None = None
    target: float = 0


def _against_torch(
    shape: tuple[int, ...], precision: str, target: float, trains: bool = True
) -> Row:
    ours = {"model": "segdecnet", "shape": shape, "precision": precision}
    peer = {"height": shape[0], "width": shape[1], "bfloat16": precision == "bfloat16"}
    return Row(
        Work("workloads:step" if trains else "workloads:inference", ours, calls=2),
        Work("torch_segdecnet:make_step", peer | {"training": trains}),
        target,
    )


def _net(model: str, shape: tuple[int, ...], batch_size: int, towers: int) -> dict[str, Any]:
    return {"model": model, "shape": shape, "batch_size": batch_size, "towers": towers}


def _against_keras(net: dict[str, Any], steps: int, target: float) -> Row:
    return Row(Work("workloads:step", net, steps), Work("keras_peers:fit", net, steps), target)


def _against_bare_graph(net: dict[str, Any], steps: int) -> Row:
    lead = max(steps // 5, 5)  # Small batches are prefetched in bundles.
    ours, bare = (Work(f"workloads:{name}", net, steps, lead) for name in ("trainer", "step"))
    return Row(ours, bare, 0.95)


def _against_plain(net: dict[str, Any], steps: int) -> Row:
    net = net | {"mirrored": True}  # XLA fuses less across what comes from another device.
    ours, plain = (Work("workloads:step", net | {"xla": xla}, steps) for xla in (True, False))
    return Row(ours, plain)


def _decision_stage(cached: bool) -> Work:
    sizes = {"images": 16, "steps": 75, "cached": cached}
    return Work("workloads:decision_stage", sizes, warm_up=False)


ROWS = {
    "seg_640_float32": _against_torch(_SMALL, "float32", 3),
    "seg_1280_float32": _against_torch(_LARGE, "float32", 3),
    "seg_640_bfloat16": _against_torch(_SMALL, "bfloat16", 2.5),
    "seg_1280_bfloat16": _against_torch(_LARGE, "bfloat16", 2.5),
    "seg_inference": _against_torch(_SMALL, "float32", 2, trains=False),
    "seg_batch_4_memory": Row(Work("workloads:step", _net("segdecnet", _SMALL, 4, 4))),
    "dec_cache": Row(_decision_stage(True), _decision_stage(False), 5),
    "convnet_64_on_2": _against_keras(_net("convnet", _DIGITS, 64, 2), 100, 1.8),
    "convnet_64_on_4": _against_keras(_net("convnet", _DIGITS, 64, 4), 100, 1.8),
    "convnet_512_on_2": _against_keras(_net("convnet", _DIGITS, 512, 2), 20, 1.1),
    "unet_on_2": _against_keras(_net("unet", _PHOTOS, 8, 2), 3, 1.1),
    "resnet18_on_2": _against_keras(_net("resnet18", _PHOTOS, 64, 2), 3, 1.1),
    "trainer_convnet": _against_bare_graph(_net("convnet", _DIGITS, 64, 2), 100),
    "trainer_resnet18": _against_bare_graph(_net("resnet18", _PHOTOS, 64, 2), 6),
    "two_cores": Row(
        Work("workloads:step", _net("unet", _PHOTOS, 16, 2), cores=2),
        Work("workloads:step", _net("unet", _PHOTOS, 16, 1), cores=1),
        1.8,
    ),
    "two_cores_matrix_product": Row(replace(_YARDSTICK, cores=2), replace(_YARDSTICK, cores=1)),
    "xla_convnet": _against_plain(_net("convnet", _DIGITS, 64, 2), 20),
    "xla_segdecnet": _against_plain(_net("segdecnet", (256, 256, 1), 1, 1), 1),
}


def measure(row: Row, rounds: int) -> dict[str, Any]:
    sides = {"ours": row.ours, "peer": row.peer, "matrix_product": _YARDSTICK}
    works = {side: work for side, work in sides.items() if work}
    timings = dict(zip(works, time_in_turns(list(works.values()), rounds), strict=True))
    result: dict[str, Any] = {side: timing.summary() for side, timing in timings.items()}
    if row.peer:
        result |= {"ratio": timings["peer"].median / timings["ours"].median, "target": row.target}
    return result


def describe(name: str, result: dict[str, Any]) -> str:
    form = "{median:.4g} s ({least:.4g} to {most:.4g}), {peak_gb:.1f} GB"
    parts = [f"{side} {form.format(**result[side])}" for side in ("ours", "peer") if side in result]
    if "ratio" in result:
        target = f" (target {result['target']})" if result["target"] else ""
        parts.insert(0, f"{result['ratio']:.2f}x{target}")
    if rate := result["ours"].get("gigaflop_per_second"):
        most = result["matrix_product"]["gigaflop_per_second"]
        parts.append(f"{rate:.0f} GFLOP/s, {rate / most:.0%} of a matrix product's {most:.0f}")
    return f"{name}: {'; '.join(parts)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default all: {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    if unknown := set(flags.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}; see --help")
    rows = {name: ROWS[name] for name in flags.rows or ROWS}
    needs_torch = any(row.peer and "torch" in row.peer.function for row in rows.values())
    if needs_torch and not importlib.util.find_spec("torch"):
        parser.error('PyTorch is missing: pip install ".[benchmarks]"')
    results = {}
    for name, row in rows.items():
        results[name] = measure(row, flags.rounds)
        print(describe(name, results[name]), file=sys.stderr if flags.json else None, flush=True)
    if flags.json:
        print(json.dumps(results))
    return int(any(result.get("ratio", 1) < result.get("target", 0) for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
