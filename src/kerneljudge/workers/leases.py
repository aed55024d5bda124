"""Turns on a device, among threads and among processes that use the same cache.

All work on a device holds a shared lease; timing holds an exclusive one. They are `flock`s, which the
kernel releases when their holder dies.
"""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal

from kerneljudge.common.errors import UserError
from kerneljudge.common.files import cache_dir
from kerneljudge.workers.devices import Device

Mode = Literal["shared", "exclusive"]


class Lease:
    """One holder's lease. Blocks nest: each has its own mode, and the outer one returns after it."""

    def __init__(self, device: Device) -> None:
        self._stem = cache_dir() / "leases" / (device.uuid or device.kind)
        self._lock: IO[bytes] | None = None
        self._mode: Mode | None = None

    def shared(self) -> contextlib.AbstractContextManager[None]:
        return self._holding("shared")

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        return self._holding("exclusive")

    def released(self) -> contextlib.AbstractContextManager[None]:
        return self._holding(None)

    @contextlib.contextmanager
    def _holding(self, mode: Mode | None) -> Iterator[None]:
        outer = self._mode
        self._switch(mode)
        try:
            yield
        except KeyboardInterrupt:
            outer = None
            raise
        finally:
            self._switch(outer)

    def _switch(self, mode: Mode | None) -> None:
        if mode == self._mode:
            return
        if self._lock:
            # Unlocked by hand, since a forked child of the caller may hold the same open file.
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            self._lock.close()
        self._lock, self._mode = None, None
        if mode:
            # Everyone passes the gate, and waits there for the lock. So a stream of shared holders
            # can't starve an exclusive one.
            with _open(self._stem.with_suffix(".gate")) as gate:
                fcntl.flock(gate, fcntl.LOCK_EX)
                self._lock = _open(self._stem.with_suffix(".lock"))
                fcntl.flock(self._lock, fcntl.LOCK_SH if mode == "shared" else fcntl.LOCK_EX)
                fcntl.flock(gate, fcntl.LOCK_UN)
            self._mode = mode


def _open(path: Path) -> IO[bytes]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab")
    except OSError as error:
        raise UserError(f"cannot write the cache {cache_dir()}: {error.strerror}; see KERNELJUDGE_CACHE") from None
