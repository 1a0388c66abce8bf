"""Caches a frozen vision tower's outputs on disk, for later epochs and later runs."""

import logging
import os
import uuid
from contextlib import suppress
from pathlib import Path

from huggingface_hub.constants import HF_HOME
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

log = logging.getLogger(__name__)

FOLDER = Path(HF_HOME) / "grouptune" / "tower"
KEPT_SHARE = 0.9  # of the limit, after an eviction. The slack saves most writes from listing the folder


class FeatureCache:
    """Keeps image features on disk up to `limit` bytes, dropping the least recently used. Runs may share it."""

    def __init__(self, tower_digest: str, limit: float) -> None:
        self._tower_digest, self._limit = tower_digest, limit
        self._used: int | None = None  # in bytes, by all towers

    def get(self, image_digest: str) -> Tensor | None:
        file = self._file(image_digest)
        try:
            features = load(file.read_bytes())["features"]
            os.utime(file)
        except (OSError, SafetensorError):
            return None
        return features

    def put(self, image_digest: str, features: Tensor) -> None:
        if features.nbytes > self._limit:
            return
        partial = FOLDER / f"{uuid.uuid4().hex}.partial"
        try:
            FOLDER.mkdir(parents=True, exist_ok=True)
            size = partial.write_bytes(save({"features": features.contiguous()}))
            partial.replace(self._file(image_digest))
            self._used = self._evict() if self._used is None or self._used + size > self._limit else self._used + size
        except OSError as error:
            log.warning(f"The tower's outputs cannot be kept in {FOLDER} ({error.strerror}), so it will run again.")
            self._limit = 0

    def _file(self, image_digest: str) -> Path:
        return FOLDER / f"{self._tower_digest[:32]}-{image_digest[:32]}.safetensors"

    def _evict(self) -> int:
        files = []
        for file in FOLDER.iterdir():
            with suppress(FileNotFoundError):
                files.append((file.stat(), file))
        used = sum(status.st_size for status, _ in files)
        if used > self._limit:
            for status, file in sorted(files, key=lambda entry: entry[0].st_mtime_ns):
                if used <= KEPT_SHARE * self._limit:
                    break
                file.unlink(missing_ok=True)
                used -= status.st_size
        return used
