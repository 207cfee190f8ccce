"""What reading from a bucket or a server costs, and that it reaches the right one."""

import threading
import time
import zipfile
from pathlib import Path

import pytest
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.servers import FTPServer

from tests.bucket_kit import BUCKET, bucket
from tests.data.layouts.samples import SAMPLES
from tests.data.making import labelled, write_folder
from towers.data.io import storage
from towers.data.layouts import open_dataset
from towers.data.tools.describing import describe
from towers.data.tools.prepare import prepare

FILES = {n: c.encode() if isinstance(c, str) else c for n, c in SAMPLES["yolo"].items()}


@pytest.fixture(scope="module")
def server():
    with bucket() as running:
        yield running


def watched(server, path):
    """The reads of one file or more that describing it takes, and the most at one time."""
    active, most = [], [0]

    def slow(method, _):
        active.append(method)
        most.append(len(active))
        time.sleep(0.05)
        active.pop()

    server.fault, server.reads = slow, []
    describe(open_dataset(path, "defect"), "defect")
    server.fault = lambda *_: None
    return [(name, size) for name, size in server.reads if name != "/plant"], max(most)


@pytest.mark.slow
def test_a_folder_takes_one_request_a_file(server):
    for name, content in FILES.items():
        storage.write_bytes(f"{BUCKET}/parts/{name}", content)
    reads, at_once = watched(server, f"{BUCKET}/parts")
    names = [name for name, _ in reads if name != "/plant/parts"]
    assert sorted(names) == sorted(f"/plant/parts/{name}" for name in FILES if FILES[name])
    assert at_once >= 4


@pytest.mark.slow
def test_a_zip_is_fetched_about_once(server, tmp_path):
    with zipfile.ZipFile(tmp_path / "d.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in FILES.items():
            archive.writestr(name, content)
    storage.upload(str(tmp_path / "d.zip"), f"{BUCKET}/d.zip")
    reads, at_once = watched(server, f"{BUCKET}/d.zip")
    assert sum(size for _, size in reads) <= 1.2 * (tmp_path / "d.zip").stat().st_size
    assert at_once >= 4


@pytest.mark.slow
def test_a_record_takes_one_request_for_its_image_and_mask(server, tmp_path):
    prepare(write_folder(tmp_path, FILES), f"{BUCKET}/records")
    source = open_dataset(f"{BUCKET}/records", "defect").train
    server.reads = []
    assert source.get(1)["mask"].any()
    [(shard, size)] = server.reads
    assert size < storage.size(f"s3:/{shard}") / 10


def test_tensorflows_files_give_exact_ranges():
    storage.write_bytes("ram://ranges/a", bytes(range(100)))
    assert storage.read_bytes("ram://ranges/a", 10, 13) == bytes([10, 11, 12])
    assert storage.read_bytes("ram://ranges/a", 98, 200) == bytes([98, 99])
    with storage.fetched(["ram://ranges/a"]) as folder:
        assert Path(folder, "a").read_bytes() == bytes(range(100))


def test_the_host_of_an_address_is_used(tmp_path):
    handler = type("Handler", (FTPHandler,), {"authorizer": DummyAuthorizer()})
    handler.authorizer.add_anonymous(
        write_folder(tmp_path, {f"d/{n}": c for n, c in FILES.items()})
    )
    server = FTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        found = open_dataset(f"ftp://127.0.0.1:{server.address[1]}/d", "defect")
    finally:
        server.close_all()
    assert labelled(found) == labelled(open_dataset(tmp_path / "d", "defect"))
