"""Throughput and scaling efficiency over tower counts and placements, on your own GPUs.

Every tower gets --batch_size_per_gpu samples, so the global batch grows with the towers.
Efficiency is each tower's throughput, as a share of the best with the fewest towers.
"""

from __future__ import annotations

import argparse
import json
from typing import Any

from timing import Work, time_in_turns

from towers.config.fields import convert
from towers.errors import UserError
from towers.internals.quiet import import_quietly

PLACEMENTS = ("cpu", "mirrored")
_RATES = ("images_per_second", "least", "most")


def sweep(flags: argparse.Namespace, device_type: str) -> list[dict[str, Any]]:
    from towers.config.model_classes import load_model_class

    shape = (*convert("image_size", flags.image_size, tuple[int, int]), flags.channels)
    each = flags.batch_size_per_gpu or load_model_class(flags.model)().stages()[0].batch_size
    points = []
    for placement in PLACEMENTS:
        for towers in flags.num_gpus:
            batch_size = towers * each
            net = {"model": flags.model, "shape": shape, "batch_size": batch_size}
            hardware = {"towers": towers, "device_type": device_type, "precision": flags.precision}
            hardware["mirrored"] = placement == "mirrored"
            # One process at a time, since each needs the GPUs' memory to itself.
            [timing] = time_in_turns(
                [Work("workloads:step", net | hardware, calls=3)], flags.rounds
            )
            seconds = timing.median, max(timing.seconds), min(timing.seconds)
            rates = zip(_RATES, (batch_size / value for value in seconds), strict=True)
            point = {"placement": placement, "towers": towers, "batch_size": batch_size}
            points.append(point | dict(rates))
    fewest = [point for point in points if point["towers"] == min(flags.num_gpus)]
    per_tower = max(point["images_per_second"] / point["towers"] for point in fewest)
    return [p | {"efficiency": p["images_per_second"] / p["towers"] / per_tower} for p in points]


def plot(points: list[dict[str, Any]], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    figure.suptitle(title)
    for axes, name in zip(figure.subplots(1, 2), ("images_per_second", "efficiency"), strict=True):
        for placement in PLACEMENTS:
            own = {p["towers"]: p[name] for p in points if p["placement"] == placement}
            axes.plot(list(own), list(own.values()), "o-", label=placement)
        axes.set(xlabel="towers", xticks=list(own), ylabel=name.replace("_", " "), ylim=(0, None))
        axes.legend(title="placement")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="segdecnet")
    parser.add_argument("--image_size", default="640x256")
    parser.add_argument("--channels", type=int, default=1)
    parser.add_argument("--batch_size_per_gpu", type=int, help="by default the model's batch")
    parser.add_argument("--num_gpus", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--device", choices=("auto", "cpu", "gpu"), default="auto")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", default="scaling.png", metavar="FILE")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    import_quietly("tensorflow")
    from towers.cluster.hardware import supports_bfloat16
    from towers.engine.devices import choose_device_type

    try:
        device_type = choose_device_type(flags.device, max(flags.num_gpus))
        if flags.precision == "bfloat16" and not supports_bfloat16(device_type):
            parser.error("this hardware has no bfloat16 arithmetic")
        points = sweep(flags, device_type)
    except UserError as error:
        parser.error(str(error))
    kind = "GPUs" if device_type == "gpu" else "logical CPU devices, which share the same cores"
    row = (
        "{placement:>9} x{towers}, batch {batch_size}: {images_per_second:.1f} images/s "
        "({least:.1f} to {most:.1f}), efficiency {efficiency:.0%}"
    )
    text = "\n".join([title := f"{flags.model} on {kind}", *(row.format(**p) for p in points)])
    print(json.dumps({"device": device_type, "points": points}) if flags.json else text, flush=True)
    plot(points, title, flags.plot)  # Last, so that its failure loses no figure.


if __name__ == "__main__":
    main()
