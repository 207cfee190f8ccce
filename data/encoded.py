"""Sources whose samples are stored as image files' bytes, in a folder, a zip or records."""

from __future__ import annotations

import hashlib
import zlib
from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from towers.data.images import decode_image, opened
from towers.data.masks import align
from towers.data.problems import naming
from towers.data.source import Sample, Source

MaskDecoder = Callable[[bytes], np.ndarray]


def checksum(image: bytes, mask: bytes | None) -> str:
    """A content key. The part before the colon is the image's alone, to find copies by."""
    key = hashlib.sha256(image).hexdigest()[:16]
    return key if mask is None else f"{key}:{zlib.crc32(mask):08x}"


class EncodedSource(Source):
    """With `blank_if_good`, a sample of class 0 has an all-zero mask, stored or not."""

    def __init__(
        self,
        labels: Sequence[int],
        names: Sequence[str],
        groups: Sequence[str],
        *,
        keys: Sequence[str],
        decode_mask: MaskDecoder,
        blank_if_good: bool,
    ) -> None:
        super().__init__(labels, names, groups)
        self._keys = keys
        self._decode_mask = decode_mask
        self._blank_if_good = blank_if_good

    @abstractmethod
    def encoded(self, index: int) -> tuple[bytes, bytes | None]:
        """The bytes of a sample's image and, if it has one, of its mask."""

    def get(self, index: int) -> Sample:
        with naming(self.names[index]):
            image, mask = self.encoded(index)
            sample = {"image": decode_image(image)}
            if self._blank_if_good and self.labels[index] == 0:
                sample["mask"] = np.zeros(sample["image"].shape[:2], np.uint8)
            elif mask is not None:
                with opened(image) as (_, header):
                    sample["mask"] = align(self._decode_mask(mask), header)
        return sample

    def content_key(self, index: int) -> str:
        return self._keys[index]
