"""Kill a run in a bucket at random moments, and fail its writes. Exits 1 if its digest changes.

The data and the run are on an S3 server on loopback. A failed write is refused either before or
after the server has stored it.
"""

from __future__ import annotations

import argparse
import random
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests import processes
from tests.bucket_kit import BUCKET, Server, bucket, put_pictures
from towers.data.io import storage

SHARE_OF_FAILED_WRITES = 0.01


def attempt(
    server: Server, name: str, steps: int, kill_after: tuple[int, float] | None
) -> int | str:
    """Returns the digest, or else the exit status. A kill comes some writes and seconds in."""
    settings = {"data_dir": f"{BUCKET}/parts", "model_dir": f"{BUCKET}/{name}", "stage": "body"}
    settings |= {"num_gpus": "2", "train_steps": str(steps), "steps_per_checkpoint": "2"}
    before = server.writes
    with processes.Trainer(variables=server.variables, steps_per_log=1, **settings) as trainer:
        if kill_after and trainer.wait_until(lambda: server.writes > before + kill_after[0], 0.001):
            time.sleep(kill_after[1])
            trainer.kill()
        if (status := trainer.exit_status()) not in (0, 1, -9) or "Traceback" in trainer.messages:
            raise RuntimeError(trainer.messages)
        return status or trainer.summary()["stages"]["body"].get("digest", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    rng, steps = random.Random(flags.seed), 8 * flags.kills + 8

    def fault(method: str, path: str) -> str | None:
        if method not in ("GET", "HEAD") and rng.random() < SHARE_OF_FAILED_WRITES:
            return rng.choice(["before", "after"])
        return None

    with bucket() as server:
        put_pictures(f"{BUCKET}/parts")
        expected, ends = attempt(server, "unbroken", steps, None), []
        server.fault = fault
        while not ends or not isinstance(ends[-1], str):
            is_killed = ends.count(-9) < flags.kills
            moment = (rng.randrange(40), rng.random() / 50) if is_killed else None
            ends.append(attempt(server, "broken", steps, moment))
        logs = [storage.read_bytes(f"{BUCKET}/{n}/metrics.jsonl") for n in ("unbroken", "broken")]
    print(f"{ends.count(-9)} kills and {ends.count(1)} stops by a failed write, in {steps} steps.")
    print(f"unbroken {expected}\nbroken   {ends[-1]}\nThe logs are equal: {logs[0] == logs[1]}.")
    return 0 if ends[-1] == expected and logs[0] == logs[1] and ends.count(-9) == flags.kills else 1


if __name__ == "__main__":
    sys.exit(main())
