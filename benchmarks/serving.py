"""Latency and throughput of `towers serve`, beside the bare SavedModel on the same files.

python benchmarks/serving.py [--models segdecnet resnet18] [--rounds 3] [--json]

The nets have their full width and random weights. The two sides take turns, and the clients share
the machine with the server. Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.timing import medians_in_turns
from tests import serving_kit as kit
from towers.exporting.export import export_run
from towers.exporting.saved_model import DEFAULT, IMAGE_BYTES, LoadedModel
from towers.serving.options import Options

BATCH, CLIENTS = Options().max_batch, 16
# The model's input, the size of the JPEG files, and the images in a round.
WORKLOADS = {
    "segdecnet": ((640, 256, 1), (1263, 500), 16),
    "resnet18": ((224, 224, 3), (333, 500), 64),
}


def measure(model: str, folder: Path, rounds: int) -> dict[str, Any]:
    shape, file_size, count = WORKLOADS[model]
    data = {"image": np.zeros((10, *shape), "uint8"), "label": np.arange(10) % 2}
    version = export_run(kit.drawn_run(folder / "run", model, data), str(folder / "export"))["path"]
    file = kit.encoded(kit.picture(0, file_size).convert("L" if shape[2] == 1 else "RGB"), "JPEG")
    body = json.dumps(kit.instances(file)).encode()

    with contextlib.ExitStack() as stack:
        url, _ = stack.enter_context(kit.server_process(folder / "export", "--name=model"))
        clients = [stack.enter_context(contextlib.closing(kit.Client(url))) for _ in range(CLIENTS)]
        pool, loaded = stack.enter_context(ThreadPoolExecutor(CLIENTS)), LoadedModel(Path(version))

        def bare(batch: int, calls: int = 1) -> None:
            for _ in range(calls):
                loaded.run(DEFAULT, {IMAGE_BYTES: np.array([file] * batch, object)})

        def served(client: kit.Client, calls: int = 1) -> None:
            client.close()  # The server drops a connection that was idle for some seconds.
            for _ in range(calls):
                status, answer = client.send("/v1/models/model:predict", body)
                assert status == 200, answer

        def crowd(calls: int) -> None:
            list(pool.map(functools.partial(served, calls=calls), clients))

        bare(1), bare(BATCH), crowd(2)  # Kernels are prepared anew for each batch size.
        alone = medians_in_turns([lambda: bare(1), lambda: served(clients[0])], max(5, count // 4))
        loads = [lambda: bare(BATCH, count // BATCH), lambda: crowd(count // CLIENTS)]
        together = medians_in_turns(loads, rounds)

    # The bare model is given whichever batch size suits it better.
    bare_rate, server_rate = max(count / together[0], 1 / alone[0]), count / together[1]
    return {
        "image_size": shape[:2],
        "file_size": file_size,
        "bare_latency_ms": round(1000 * alone[0], 1),
        "server_latency_ms": round(1000 * alone[1], 1),
        "bare_images_per_second": round(bare_rate, 2),
        "server_images_per_second": round(server_rate, 2),
        "server_share": round(server_rate / bare_rate, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    results = {}
    for model in flags.models:
        with tempfile.TemporaryDirectory() as folder:
            results[model] = measure(model, Path(folder), flags.rounds)
    print(json.dumps(results, indent=None if flags.json else 1))


if __name__ == "__main__":
    main()
