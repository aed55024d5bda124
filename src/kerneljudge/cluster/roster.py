"""Which judges there are, and which of them takes the next call."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from kerneljudge.common.errors import UserError
from kerneljudge.workers.devices import Device

T = TypeVar("T")

# How long calls wait for a node to join, once the last one is lost.
VACANCY_S = 600.0
# Opening a problem on another device costs about as much as waiting behind this many calls.
_WARMTH = 2


class Member(Protocol):
    device: Device
    capacity: int

    def apply(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...


class MemberLostError(Exception):
    """The judge's process or node went away during the call, which another can repeat."""


class NoJudgeError(UserError):
    """Nothing can be judged any more."""


def most_usual(devices: Sequence[Device], name: str | None) -> list[Device]:
    """The devices of one model, among those whose name holds `name`: times from different models don't compare."""
    names = Counter(device.name for device in devices if (name or "").casefold() in device.name.casefold())
    if not names:
        raise UserError(f"no device is named {name!r}. There are: {', '.join(sorted({d.name for d in devices}))}")
    chosen = max(sorted(names), key=lambda found: (found == name, names[found]))
    return [device for device in devices if device.name == chosen]


class Roster:
    """Thread-safe."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._calls: dict[Member, int] = {}
        # The member that last had each problem, and so has its references warm and its kernels built.
        self._homes: dict[str, Member] = {}
        self._vacant_since = time.monotonic()
        self._closed = False
        self._in_flight = 0

    @property
    def members(self) -> list[Member]:
        with self._changed:
            return list(self._calls)

    def add(self, member: Member) -> None:
        with self._changed:
            self._calls[member] = 0
            self._changed.notify_all()

    def remove(self, member: Member) -> None:
        with self._changed:
            if self._calls.pop(member, None) is not None:
                self._vacant_since = time.monotonic()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def wait_until_idle(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._in_flight, timeout_s)

    @contextmanager
    def member_for(self, problem: str | None) -> Iterator[Member]:
        with self._changed:
            patience_s = self._vacant_since + VACANCY_S - time.monotonic()
            if not self._changed.wait_for(lambda: self._calls or self._closed, patience_s):
                raise NoJudgeError(f"the cluster has had no node to judge on for {VACANCY_S:.0f} s")
            if self._closed:
                raise NoJudgeError("the judge was closed")
            home = self._homes.get(problem) if problem else None
            member = min(self._calls, key=lambda one: (self._calls[one] - _WARMTH * (one is home), one is home))
            self._calls[member] += 1
            self._in_flight += 1
            if problem:
                self._homes[problem] = member
        try:
            yield member
        except MemberLostError:
            self.remove(member)
            raise
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()
                if member in self._calls:
                    self._calls[member] -= 1
