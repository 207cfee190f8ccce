"""Real `train.py` processes, alone or as a cluster on loopback, and what they leave behind."""

import contextlib
import json
import multiprocessing
import os
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

from tqdm import tqdm

from towers.cli.main import main

ROOT = Path(__file__).resolve().parent.parent
BATCH_NORM = f"{ROOT}/tests/tiny_models.py:BatchNormNet"
SEGDECNET = f"{ROOT}/tests/tiny_models.py:SmallSegDecNet"
PATIENCE = 300  # Seconds. Only a hang takes this long.

# Trainers are forked from a process that has imported TensorFlow, which saves seconds on each.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["towers.api", "towers.layers", "sklearn.metrics"])


def as_flags(**settings):
    options = [f"--set={key}={value}" for key, value in settings.pop("set", {}).items()]
    settings = {"model": BATCH_NORM, "device": "cpu", **settings}
    return ["--json", *options, *(f"--{name}={value}" for name, value in settings.items())]


def tf_configs(hosts):
    """One TF_CONFIG a host, with free ports."""
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(hosts)
        ]
        chief, *workers = (f"127.0.0.1:{each.getsockname()[1]}" for each in sockets)
    tasks = [("chief", 0), *(("worker", index) for index in range(hosts - 1))]
    cluster = {"chief": [chief], "worker": workers}
    return [
        json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})
        for role, index in tasks
    ]


class Trainer:
    """Keywords are flags. It is killed when its `with` block ends, or with this process."""

    def __init__(self, tf_config="", core=None, variables=(), **settings):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        self._out.touch(), self._err.touch()
        variables = {"TF_CONFIG": tf_config, **dict(variables)}
        arguments = (as_flags(**settings), variables, core, self._out, self._err)
        self._process = _context.Process(target=_train, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    @property
    def running(self):
        return self._process.is_alive()

    @property
    def messages(self):
        return self._err.read_text()

    def kill(self):
        self._process.kill()
        self._process.join()

    def wait_until(self, condition, every=0.01):
        """Returns False if the process ends first."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if not self.running:
                return False
            assert time.monotonic() < deadline, self.messages
            time.sleep(every)
        return True

    def exit_status(self):
        self._process.join(PATIENCE)
        assert not self.running, self.messages
        return self._process.exitcode

    def summary(self):
        assert self.exit_status() == 0, self.messages
        return json.loads(self._out.read_text())


@contextlib.contextmanager
def cluster(hosts, cores=None, **settings):
    """The chief, then the workers."""
    with contextlib.ExitStack() as stack:
        places = zip(tf_configs(hosts), cores or [None] * hosts, strict=True)
        yield [stack.enter_context(Trainer(config, core, **settings)) for config, core in places]


def train(hosts=1, **settings):
    """Train to the end, and return each host's summary."""
    with cluster(hosts, **settings) as trainers:
        return [trainer.summary() for trainer in trainers]


def newest_checkpoint(model_dir):
    """Its number, or 0."""
    markers = Path(model_dir).glob("checkpoints/ckpt-*.json")
    return max((int(path.stem.removeprefix("ckpt-")) for path in markers), default=0)


def read_tensors(model_dir):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(model_dir))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def read_metrics(model_dir):
    return [json.loads(line) for line in Path(model_dir, "metrics.jsonl").read_text().splitlines()]


def differences(model_dir, other_dir):
    """The tensors whose bits differ between two runs, and the log if it does."""
    first, second = (
        {name: value.tobytes() for name, value in read_tensors(folder).items()}
        | {"metrics.jsonl": read_metrics(folder)}
        for folder in (model_dir, other_dir)
    )
    return sorted(name for name in first | second if first.get(name) != second.get(name))


def _train(flags, variables, core, out, err):
    os.environ.update(variables, no_grpc_proxy="127.0.0.1")
    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which a kill would leak.
    if core is not None:
        os.sched_setaffinity(0, {core})
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    sys.argv = ["train.py", *flags]
    sys.exit(main(command="train"))
