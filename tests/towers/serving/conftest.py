import shutil

import pytest

from tests.serving_kit import (
    drawn_run,
    server_thread,
)
from tests.tiny_models import BatchNormNet
from towers.exporting.export import export_run


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    export_run(drawn_run(folder / "run", BatchNormNet), str(folder / "export"))
    shutil.rmtree(folder / "run")
    return folder / "export"


@pytest.fixture(scope="module")
def url(exports):
    limits = {"max_body_mb": 0.1, "max_instances": 3, "max_pixels": 10_000, "max_queue": 2}
    with server_thread(exports, max_request_pixels=15_000, **limits) as url:
        yield url
