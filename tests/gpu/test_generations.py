"""What the installed TensorFlow and cuDNN have kernels for."""

import importlib.metadata
import mmap
import struct
from pathlib import Path

import pytest
import tensorflow as tf
from packaging.requirements import Requirement

from towers import UserError
from towers.cluster import gpus

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="a build without CUDA")


def test_the_generations_are_those_of_the_kernels_in_the_library():
    """NVIDIA's compiler packs each kernel's versions as a fat binary, with a header on each."""
    library, found = Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2"), set()
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        start = data.find(b"\x50\xed\x55\xba\x01\x00\x10\x00") + 16
        end = start + struct.unpack_from("<Q", data, start - 8)[0]
        while start < end:
            header, size, generation = struct.unpack_from("<4xIQ12xI", data, start)
            found.add(divmod(generation, 10))
            start += header + size
    assert set(gpus.compiled_for()) == found


def test_only_a_gpu_newer_than_the_package_lacks_kernels():
    newer = (max(gpus.compiled_for())[0] + 1, 0)
    assert gpus.without_kernels([(7, 5), (8, 6), newer]) == [f"{newer[0]}.0"]


def test_a_gpu_older_than_the_package_is_refused():
    with pytest.raises(UserError, match=r"capability 5\.2, and this TensorFlow needs"):
        gpus.refuse_too_old([(8, 0), (5, 2)])


def install_cudnn(version, folder, monkeypatch):
    record = folder / version / f"nvidia_cudnn_cu12-{version}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: nvidia-cudnn-cu12\nVersion: {version}\n")
    monkeypatch.syspath_prepend(record.parent)


@pytest.mark.parametrize("generation", [(6, 0), (6, 1), (7, 0)])
def test_an_old_gpu_is_told_a_cudnn_that_tensorflow_accepts(tmp_path, monkeypatch, generation):
    install_cudnn("9.11.0.98", tmp_path, monkeypatch)
    gpus.refuse_too_old([(7, 5)])
    with pytest.raises(UserError, match=r"cuDNN 9\.11\.0\.98 has no kernels") as refusal:
        gpus.refuse_too_old([(8, 0), generation])
    name, version = str(refusal.value).split()[-1].split("==")
    needs = map(Requirement, importlib.metadata.requires("tensorflow"))
    assert [version in need.specifier for need in needs if need.name == name] == [True]
    install_cudnn(version, tmp_path, monkeypatch)
    gpus.refuse_too_old([generation])
