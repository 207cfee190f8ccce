"""towergrad beside its peers on this machine's CPU. Run it on an idle machine.

Each row is the fastest peer's median time over ours. It exits 1 if a row misses its target.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import sys
from dataclasses import dataclass, field, replace
from typing import Any

from timing import Work, time_in_turns

from towers.internals.cpu import has_bfloat16, is_x86_without_avx512

_SMALL, _LARGE = (640, 256, 1), (1280, 512, 1)
_DIGITS, _PHOTOS = (28, 28, 1), (64, 64, 3)
_YARDSTICKS = {
    "NumPy": Work("matrix_product:in_numpy", {}, calls=3, on_tensorflow=False),
    "TensorFlow": Work("matrix_product:in_tensorflow", {}, calls=3),
}
_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


@dataclass(frozen=True)
class Row:
    ours: Work
    peers: dict[str, Work] = field(default_factory=dict)
    target: float = 0
    target_with_avx512: float | None = None
    most_gb: float | None = None
    share: float = 1  # Of the peer's images, in one call of ours.


def _torch(function: str, arguments: dict[str, Any], calls: int = 1) -> dict[str, Work]:
    eager = Work(f"torch_peers:{function}", arguments, calls, on_tensorflow=False)
    compiled = replace(eager, arguments=arguments | {"compiled": True})
    return {"PyTorch": eager, "torch.compile": compiled}


def _seg(shape: tuple[int, ...], precision: str, calls: int, *targets: Any) -> Row:
    net = {"model": "segdecnet", "shape": shape, "precision": precision}
    return Row(Work("workloads:step", net, calls), _torch("step", net, calls), *targets)


def _net(model: str, shape: tuple[int, ...], batch_size: int, towers: int) -> dict[str, Any]:
    return {"model": model, "shape": shape, "batch_size": batch_size, "towers": towers}


def _against_keras(net: dict[str, Any], steps: int, target: float) -> Row:
    keras = Work("keras_peers:fit", net, steps)
    return Row(Work("workloads:step", net, steps), {"Keras": keras}, target)


def _against_torch(net: dict[str, Any], steps: int) -> Row:
    whole = {name: value for name, value in net.items() if name != "towers"}
    return Row(Work("workloads:step", net, steps), _torch("step", whole, steps), 1)


def _one_image(model: str, shape: tuple[int, ...], steps: int) -> Row:
    one, two = (Work("workloads:step", _net(model, shape, size, 2), steps) for size in (2, 4))
    return Row(one, {"two images a tower": two}, 0.8, share=0.5)


def _against_bare_graph(net: dict[str, Any], steps: int) -> Row:
    lead = max(steps // 5, 5)  # Small batches are prefetched in bundles.
    ours, bare = (Work(f"workloads:{name}", net, steps, lead) for name in ("trainer", "step"))
    return Row(ours, {"our bare graph": bare}, 0.95)


def _against_plain(net: dict[str, Any], steps: int) -> Row:
    net = net | {"mirrored": True}  # XLA fuses less across what comes from another device.
    ours, plain = (Work("workloads:step", net | {"xla": xla}, steps) for xla in (True, False))
    return Row(ours, {"ours without XLA": plain})


def _shards(net: dict[str, Any], steps: int, most_cost: float) -> Row:
    ours, plain = (
        Work("workloads:step", net | {"shards": n}, steps) for n in (net["towers"], None)
    )
    return Row(ours, {"as many plain towers": plain}, 1 / (1 + most_cost))


def _default_shards(shape: tuple[int, ...]) -> Row:
    def step(towers: int, shards: int | None = None) -> Work:
        return Work("workloads:step", _net("segdecnet", shape, 4, towers) | {"shards": shards}, 2)

    return Row(step(2, shards=2), {"one plain tower": step(1), "two": step(2)}, 1 / 1.05)


def _decision_stage(cached: bool) -> Work:
    sizes = {"images": 16, "steps": 75, "cached": cached}
    return Work("workloads:decision_stage", sizes, warm_up=False)


ROWS = {
    "seg_640_float32": _seg(_SMALL, "float32", 2, 5, 4, 2.0),
    "seg_1280_float32": _seg(_LARGE, "float32", 1, 5, 4),
    "seg_640_bfloat16": _seg(_SMALL, "bfloat16", 2, 2.5),
    "seg_inference": Row(
        Work("workloads:inference", {"shape": _SMALL}, 4),
        _torch("inference", {"shape": _SMALL}, 4),
        3,
    ),
    "unet_keras": _against_keras(_net("unet", _PHOTOS, 8, 2), 3, 1.5),
    "unet_torch": _against_torch(_net("unet", _PHOTOS, 8, 2), 3),
    "resnet18_keras": _against_keras(_net("resnet18", _PHOTOS, 64, 2), 3, 1.5),
    "resnet18_torch": _against_torch(_net("resnet18", _PHOTOS, 64, 2), 3),
    "convnet_64_keras": _against_keras(_net("convnet", _DIGITS, 64, 2), 100, 1.8),
    "convnet_512_keras": _against_keras(_net("convnet", _DIGITS, 512, 2), 20, 1.1),
    "one_image_segdecnet": _one_image("segdecnet", _SMALL, 1),
    "one_image_unet": _one_image("unet", (128, 128, 3), 3),
    "one_image_resnet18": _one_image("resnet18", (224, 224, 3), 4),
    "one_image_convnet": _one_image("convnet", _PHOTOS, 200),
    "trainer_segdecnet": _against_bare_graph(_net("segdecnet", _SMALL, 1, 1), 3),
    "trainer_resnet18": _against_bare_graph(_net("resnet18", _PHOTOS, 64, 2), 6),
    "trainer_convnet": _against_bare_graph(_net("convnet", _DIGITS, 64, 2), 100),
    "dec_cache": Row(_decision_stage(True), {"ours without the cache": _decision_stage(False)}, 5),
    "two_cores": Row(
        Work("workloads:step", _net("unet", _PHOTOS, 16, 2), 2, cores=2),
        {"one tower on one core": Work("workloads:step", _net("unet", _PHOTOS, 16, 1), cores=1)},
        1.8,
    ),
    "default_shards": _default_shards((256, 256, 1)),
    "shards_segdecnet": _shards(_net("segdecnet", (256, 256, 1), 4, 4), 2, 0.1),
    "shards_resnet18": _shards(_net("resnet18", _PHOTOS, 64, 4), 3, 0.25),
    "xla_convnet": _against_plain(_net("convnet", _DIGITS, 64, 2), 20),
    "xla_segdecnet": _against_plain(_net("segdecnet", (256, 256, 1), 1, 1), 1),
}


def measure(row: Row, rounds: int) -> dict[str, Any]:
    works = {"ours": row.ours, **row.peers, **_YARDSTICKS}
    timings = dict(zip(works, time_in_turns(list(works.values()), rounds), strict=True))
    peer, yardstick = (
        min(names, key=lambda n: timings[n].median) for names in (row.peers, _YARDSTICKS)
    )
    ratio = row.share * timings[peer].median / timings["ours"].median
    target = row.target if is_x86_without_avx512() else row.target_with_avx512 or row.target
    return {
        "ratio": ratio,
        "target": target,
        "met": ratio >= target and timings["ours"].peak_gb <= (row.most_gb or float("inf")),
        "ours": timings["ours"].summary(),
        "peer": timings[peer].summary(),
        "peers": {name: timings[name].summary() for name in row.peers},
        "matrix_product": timings[yardstick].summary(),
    }


def describe(name: str, result: dict[str, Any]) -> str:
    form = "{} {median:.4g} s ({least:.4g} to {most:.4g}), {peak_gb:.2f} GB"
    target = f" (target {result['target']:.3g}{', missed' * (not result['met'])})"
    parts = [f"{result['ratio']:.2f}x{target if result['target'] else ''}"]
    sides = {"ours": result["ours"], **result["peers"]}
    parts += [form.format(side, **summary) for side, summary in sides.items()]
    if rate := result["ours"].get("gigaflop_per_second"):
        most = result["matrix_product"]["gigaflop_per_second"]
        parts.append(f"{rate:.0f} GFLOP/s, {rate / most:.0%} of a matrix product's {most:.0f}")
    return f"{name}: {'; '.join(parts)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default all: {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--avx2", action="store_true", help="keep every side from using AVX-512")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    if unknown := set(flags.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}; see --help")
    os.environ.pop("OPENBLAS_CORETYPE", None)  # It would hold the yardstick back.
    os.environ.update(_AVX2 if flags.avx2 else {})
    possible = [name for name in ROWS if has_bfloat16() or "bfloat16" not in name]
    rows = {name: ROWS[name] for name in flags.rows or possible}
    if any("PyTorch" in row.peers for row in rows.values()) and not importlib.util.find_spec(
        "torch"
    ):
        parser.error('PyTorch is missing: pip install ".[torch]", apart from ".[cuda]"')
    results = {}
    for name, row in rows.items():
        try:
            results[name] = measure(row, flags.rounds)
        except EOFError:  # It has printed why, such as torch.compile finding no C++ compiler.
            print(f"{name}: one side failed", file=sys.stderr)
            results[name] = {"met": False}
            continue
        print(describe(name, results[name]), file=sys.stderr if flags.json else None, flush=True)
    if flags.json:
        print(json.dumps(results))
    return int(not all(result["met"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
