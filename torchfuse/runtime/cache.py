"""Compiled kernels on disk: verified, private to their user and bounded in size."""

from __future__ import annotations

import hashlib
import json
import os
import re
import stat
import tempfile
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchfuse.errors import TorchfuseError

# The folder may hold the user's own files, so only these names are ever deleted.
_ENTRY = re.compile(r"[0-9a-f]{64}\.torchfuse")
_TEMPORARY = re.compile(r"\.torchfuse-\w+\.partial")
_TALLY = ".torchfuse-tally"

_DIGEST_BYTES = 32
_BLOCK_BYTES = 4096
_STALE_SECONDS = 3600

_unwritable_folders: set[Path] = set()


def cache_key(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@dataclass(frozen=True)
class KernelCache:
    """Bytes by key. It holds no state in memory, so threads and processes share it freely."""

    path: Path
    max_bytes: int = 1 << 30

    def get(self, key: str) -> bytes | None:
        entry = self._entry(key)
        try:
            self._check_private()
            stored = entry.read_bytes()
        except OSError:
            return None
        data = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] != _digest(key, data):
            return None
        with suppress(OSError):  # A read-only cache still serves what it has.
            os.utime(entry)
        return data

    def put(self, key: str, data: bytes) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._check_private()
            self._make_room(_DIGEST_BYTES + len(data))
            self._write(self._entry(key), _digest(key, data) + data)
        except OSError as error:
            if self.path not in _unwritable_folders:
                _unwritable_folders.add(self.path)
                warnings.warn(
                    f"torchfuse cannot write to its cache {self.path} ({error.strerror}), so "
                    "the next run will compile again; set TORCHFUSE_CACHE_DIR to another folder",
                    stacklevel=2,
                )

    def _entry(self, key: str) -> Path:
        return self.path / f"{cache_key(key)}.torchfuse"

    def _check_private(self) -> None:
        status = self.path.stat()
        if status.st_uid != os.geteuid():
            problem = "belongs to another user"
        elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            problem = "is writable by other users (`chmod go-w` puts that right)"
        else:
            return
        raise TorchfuseError(
            f"torchfuse runs the code in its cache, and will not trust {self.path}, which "
            f"{problem}; set TORCHFUSE_CACHE_DIR or cache_dir to a private folder"
        )

    def _write(self, entry: Path, content: bytes) -> None:
        # No fsync: the digest rejects whatever a power cut leaves.
        descriptor, temporary = tempfile.mkstemp(".partial", ".torchfuse-", self.path)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            os.replace(temporary, entry)
        finally:
            Path(temporary).unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """Scan the folder only once an eighth of the bound has been written since the last scan.

        The tally grows by a byte per block written. Appends are atomic, so it needs no lock.
        """
        slack = self.max_bytes // 8
        descriptor = os.open(self.path / _TALLY, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with open(descriptor, "ab", buffering=0) as tally:
            tally.write(bytes(size // _BLOCK_BYTES + 1))
            if tally.tell() * _BLOCK_BYTES > slack:
                tally.truncate(0)
                self._trim(self.max_bytes - slack - size)

    def _trim(self, room: int) -> None:
        entries = []
        stale_before = time.time() - _STALE_SECONDS
        for file in self.path.iterdir():
            with suppress(FileNotFoundError):  # Another process may be trimming too.
                status = file.lstat()
                if _ENTRY.fullmatch(file.name):
                    entries.append((status.st_mtime_ns, status.st_size, file))
                elif _TEMPORARY.fullmatch(file.name) and status.st_mtime < stale_before:
                    file.unlink()
        for _, size, file in sorted(entries, reverse=True):
            room -= size
            if room < 0:
                file.unlink(missing_ok=True)


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(cache_key(key).encode() + data).digest()
