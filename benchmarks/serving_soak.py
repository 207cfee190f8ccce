"""Loads a server on loopback with good and malformed requests, and swaps its version early on.

python benchmarks/serving_soak.py [--requests 20000] [--clients 16] [--json]

Exits 1 if a good request fails or gets another's answer, a bad one lacks a clear error, or the
server's memory grows between the first quarter of the requests and the end.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests import serving_kit as kit
from tests.tiny_models import BatchNormNet
from towers.exporting.export import export_run
from towers.exporting.saved_model import DEFAULT, IMAGE_BYTES, LoadedModel

ROUTE = "/v1/models/soak:predict"
MOST_GROWTH_MB = 10
_FILES = [
    kit.encoded(kit.picture(seed, (300 + 40 * seed, 200)), kind)
    for seed, kind in enumerate(("JPEG", "PNG", "BMP") * 3)
]
# Each with words that its error must hold. The cut BMP fails only inside a batch.
_MALFORMED = [
    (b'{"instances": [', "not JSON"),
    ({"instances": []}, "at least one"),
    ({"instances": [{"picture": kit.b64(_FILES[0])}]}, "takes the inputs"),
    ({"instances": [{"b64": "?"}]}, "base64"),
    (kit.instances(b"no image"), "not an image"),
    (kit.instances(*[b""] * 65), "--max_instances"),
    (kit.instances(_FILES[1][: len(_FILES[1]) // 2]), "damaged"),
    (kit.instances(_FILES[2][: len(_FILES[2]) // 2]), "cannot be decoded"),
    (kit.instances(_FILES[0][: len(_FILES[0]) // 2] + b"\xff\xd9"), "damaged"),
]


def soak(
    url: str,
    versions: list[Path],
    swap: Callable[[], object],
    requests: int,
    clients: int,
    memory: Callable[[], float] = float,
) -> dict[str, Any]:
    """`swap` publishes the second of `versions`. Every third request is malformed."""
    expected = [
        LoadedModel(path).run(DEFAULT, {IMAGE_BYTES: np.array(_FILES, object)})["probabilities"]
        for path in versions
    ]
    good = [json.dumps(kit.instances(file)).encode() for file in _FILES]
    numbers = itertools.count()
    after_swap: list[int] = []
    megabytes: dict[int, float] = {}

    def judge(number: int, client: kit.Client) -> str:
        if number % 3 == 2:
            body, words = _MALFORMED[number // 3 % len(_MALFORMED)]
            status, answer = client.send(ROUTE, body)
            is_clear = 400 <= status < 500 and words in json.loads(answer)["error"]
            return "refused clearly" if is_clear else f"FAILED: {status} {answer!r}"
        file = (number - number // 3) % len(good)
        status, answer = client.send(ROUTE, good[file])
        if status != 200:
            return f"FAILED: {status} {answer!r}"
        found = json.loads(answer)["predictions"][0]["probabilities"]
        for version, rows in enumerate(expected, 1):
            if np.allclose(found, rows[file], rtol=0, atol=1e-5):
                if version == 2:
                    after_swap.append(number)
                return f"answered by version {version}"
        return "FAILED: a wrong answer"

    def work(_: int) -> list[str]:
        outcomes = []
        with contextlib.closing(kit.Client(url)) as client:
            # Goes on past `requests` if need be, so that the new version always gets a share.
            while (number := next(numbers)) < requests or len(after_swap) < requests // 6:
                if number > 100 * requests:
                    return [*outcomes, "FAILED: the new version never answered"]
                if number == requests // 10:  # Early, since a swap frees what has piled up.
                    swap()
                if number % (requests // 20) == 0:
                    megabytes[number] = memory()
                outcomes.append(judge(number, client))
        return outcomes

    with ThreadPoolExecutor(clients) as pool:
        outcomes = Counter(itertools.chain(*pool.map(work, range(clients))))
    return {"requests": outcomes.total(), "outcomes": dict(outcomes), "memory_mb": megabytes}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for seed in (1, 2):
            run = kit.drawn_run(root / f"run{seed}", BatchNormNet, seed=seed)
            export_run(run, str(root / "served"))
        versions = [root / "served/1", (root / "served/2").rename(root / "next")]
        with kit.server_process(root / "served", "--name=soak", "--poll_seconds=0.1") as served:
            url, process = served[0], psutil.Process(served[1].pid)
            result = soak(
                url,
                versions,
                lambda: versions[1].rename(root / "served/2"),
                flags.requests,
                flags.clients,
                lambda: round(process.memory_info().rss / 1e6, 1),
            )
            result["memory_mb"][result["requests"]] = round(process.memory_info().rss / 1e6, 1)
    readings = [mb for _, mb in sorted(result["memory_mb"].items())]
    # By then the old version is gone, and the allocator's pools have filled.
    result["growth_mb"] = round(max(readings[5:]) - readings[5], 1)
    failed = any(outcome.startswith("FAILED") for outcome in result["outcomes"])
    result["passed"] = not failed and result["growth_mb"] < MOST_GROWTH_MB
    print(json.dumps(result, indent=None if flags.json else 1))
    return int(not result["passed"])


if __name__ == "__main__":
    sys.exit(main())
