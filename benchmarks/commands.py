"""What whole commands cost, and whether `--num_gpus` changes a bit. Run it on an idle machine.

python benchmarks/commands.py [digests] [check]
python benchmarks/commands.py readme KolektorSDD.zip
"""

from __future__ import annotations

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def cpu_seconds(*arguments: str) -> tuple[float, str]:
    """Of Python with these arguments. Also returns what it printed."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stdout


def digests() -> None:
    """Each run takes the stage seg's first two steps, evaluates and saves."""
    for count in (1, 2, 3, 4, 8):
        with tempfile.TemporaryDirectory() as folder:
            flags = "--stage=seg", "--train_steps=2", "--steps_per_eval=2", f"--num_gpus={count}"
            seconds, printed = cpu_seconds(
                f"{ROOT}/train.py", *flags, f"--model_dir={folder}", "--json"
            )
        digest = json.loads(printed)["stages"]["seg"]["digest"]
        print(f"{count} towers: {seconds:.1f} CPU s, digest {digest[:16]}", flush=True)


def check() -> None:
    """The import's time depends on what is installed, since Keras loads all that it finds."""
    bare = min(cpu_seconds("-c", "import tensorflow")[0] for _ in range(3))  # The first is cold.
    seconds = cpu_seconds("-m", "towers", "check", "--num_gpus=3")[0]
    print(f"check: {seconds:.0f} CPU s, {seconds / bare:.0f} times the import's {bare:.1f}")


def readme(data: str) -> None:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        for stage in ("seg", "dec"):
            flags = "--num_gpus=4", f"--stage={stage}", f"--data_dir={data}"
            cpu_seconds(f"{ROOT}/train.py", *flags, f"--model_dir={folder}")
        figures = json.loads(
            cpu_seconds(f"{ROOT}/evaluate.py", f"--model_dir={folder}", "--json")[1]
        )
    minutes = (time.perf_counter() - start) / 60
    print(f"{minutes:.1f} min, average precision {figures['average_precision']:.3f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["readme"]:
        readme(*sys.argv[2:])
    else:
        for name in sys.argv[1:] or ("digests", "check"):
            {"digests": digests, "check": check}[name]()
