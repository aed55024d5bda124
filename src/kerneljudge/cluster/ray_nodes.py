"""A judge for each GPU of a Ray cluster. Only problems, kernels and verdicts travel."""

import contextlib
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, Self, TypeVar, cast
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kerneljudge.cluster.roster import MemberLostError, Roster, most_usual
from kerneljudge.common.errors import UserError
from kerneljudge.judge.judge import Judge
from kerneljudge.workers.devices import Device, DeviceKind

T = TypeVar("T")
# A node's id, and a count among its GPUs.
Seat = tuple[str, int]

_POLL_S = 2.0
_CONNECT_TIMEOUT_S = 10.0
# How long the first call waits for all seats, and for any. Seats that come later still join.
_START_ALL_S, _START_ANY_S = 30.0, 300.0
_CALLS_PER_ACTOR = 256
_ID_CHARS = 8

_log = logging.getLogger(__name__)


class _Actor:
    """Lives on a node."""

    def start(self, kind: DeviceKind, sandbox: bool, wanted_version: str) -> tuple[Device, int]:
        if (own_version := version("kerneljudge")) != wanted_version:
            raise UserError(f"it has kerneljudge {own_version}, and this machine has {wanted_version}")
        # Ray shows an actor only the GPU that it reserved.
        self._judge = Judge(kind, sandbox=sandbox)
        return self._judge.device, self._judge.capacity

    def apply(self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        return function(self._judge, *args, **kwargs)


class _RemoteJudge:
    device: Device
    capacity: int

    def __init__(self, node: str, kind: DeviceKind, sandbox: bool) -> None:
        self.node = node[:_ID_CHARS]
        self._first_loss = threading.Lock()
        self.actor = (
            cast(Any, ray.remote(_Actor))
            .options(
                num_cpus=0,
                num_gpus=int(kind == "cuda"),
                max_concurrency=_CALLS_PER_ACTOR,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            )
            .remote()
        )
        # None once it has answered.
        self.starting = self.actor.start.remote(kind, sandbox, version("kerneljudge"))

    def apply(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        try:
            return cast(T, ray.get(self.actor.apply.remote(function, args, kwargs)))
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            self.note_loss()
            raise MemberLostError from error

    def note_loss(self) -> None:
        if self._first_loss.acquire(blocking=False):
            _log.warning("Lost a judge on node %s. Its calls are repeated.", self.node)

    def stop(self) -> None:
        # The calls that this ends are no news.
        self._first_loss.acquire(blocking=False)
        ray.kill(self.actor)


class RayNodes:
    """Keeps the roster in step with the cluster: new nodes join it, and a judge that died is started again."""

    def __init__(
        self, roster: Roster, address: str, kind: DeviceKind | None, gpu_name: str | None, sandbox: bool
    ) -> None:
        self._roster, self._address, self._gpu_name, self._sandbox = roster, address, gpu_name, sandbox
        self._kind = kind
        self._seated: dict[Seat, _RemoteJudge] = {}
        # Seats that are not tried again, and why.
        self._refused: dict[Seat, str] = {}
        self._model: str | None = None
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if not ray.is_initialized():
                _connect(self._address)
                stack.callback(ray.shutdown)
            stack.callback(self._stop_judges)
            has_gpus = any(offer.get("GPU") for offer in _offers().values())
            self._kind = self._kind or ("cuda" if has_gpus else "cpu")
            self._wait_for_judges()
            watcher = threading.Thread(target=self._watch, name="kerneljudge-ray", daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(self._stopped.set)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def _stop_judges(self) -> None:
        for seat in list(self._seated):
            self._dismiss(seat)
        # A call that reached Ray after its shutdown would make it start a cluster of its own.
        self._roster.wait_until_idle(_CONNECT_TIMEOUT_S)

    def _wait_for_judges(self) -> None:
        began = time.monotonic()
        ready: dict[Seat, _RemoteJudge] = {}
        self._seat_judges()
        while any(judge.starting for judge in self._seated.values()):
            if time.monotonic() - began > (_START_ALL_S if ready else _START_ANY_S):
                break
            time.sleep(0.1)
            ready |= self._newly_ready()
        if not ready:
            usual = "its GPUs are all in use" if self._seated else "it has no GPU"
            cause = next(iter(self._refused.values()), usual)
            raise UserError(f"no node of the Ray cluster at {self._address} can judge: {cause}")
        self._model = most_usual([judge.device for judge in ready.values()], self._gpu_name)[0].name
        self._admit(ready)

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_S):
            with contextlib.suppress(RayError):
                self._admit(self._newly_ready())
                self._seat_judges()

    def _seat_judges(self) -> None:
        assert self._kind
        seats = [
            (node, index)
            for node, offer in _offers().items()
            # A head node that offers no CPUs wants no work.
            for index in range(int(offer.get("GPU", 0) if self._kind == "cuda" else "CPU" in offer))
        ]
        members = self._roster.members
        for seat, judge in list(self._seated.items()):
            if seat not in seats or not (judge.starting or judge in members):
                judge.note_loss()
                self._dismiss(seat)
        for seat in seats:
            if seat not in self._seated and seat not in self._refused:
                self._seated[seat] = _RemoteJudge(seat[0], self._kind, self._sandbox)

    def _newly_ready(self) -> dict[Seat, _RemoteJudge]:
        ready = {}
        for seat, judge in list(self._seated.items()):
            if judge.starting and ray.wait([judge.starting], timeout=0)[0]:
                try:
                    judge.device, judge.capacity = ray.get(judge.starting)
                    judge.starting, ready[seat] = None, judge
                except RayError as error:
                    cause = str(error.cause if isinstance(error, RayTaskError) else error)
                    self._dismiss(seat, cause.strip().rpartition("\n")[2])
        return ready

    def _admit(self, ready: dict[Seat, _RemoteJudge]) -> None:
        for seat, judge in ready.items():
            if judge.device.name == self._model:
                self._roster.add(judge)
            else:
                self._dismiss(seat, f"it has {judge.device.name}, and the others have {self._model}")

    def _dismiss(self, seat: Seat, lasting_cause: str | None = None) -> None:
        judge = self._seated.pop(seat)
        self._roster.remove(judge)
        judge.stop()
        if lasting_cause:
            self._refused[seat] = lasting_cause
            _log.warning("Node %s does not judge: %s", judge.node, lasting_cause)


def _offers() -> dict[str, dict[str, float]]:
    """The resources of each living node."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]


def _connect(address: str) -> None:
    try:
        if address != "auto":
            parts = urlsplit(address if "://" in address else f"//{address}")
            # This also refuses "local", for which Ray would start a cluster whose workers inherit the API keys.
            if not parts.hostname or not parts.port:
                raise ValueError("give HOST:PORT, ray://HOST:PORT or auto")
            # Ray itself tries a dead address for many minutes.
            socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S).close()
        on_termination = signal.getsignal(signal.SIGTERM)
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        # Ray's handler exits before a sweep has written its scores.
        if signal.getsignal(signal.SIGTERM) != on_termination:
            signal.signal(signal.SIGTERM, on_termination)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise UserError(f"cannot join the Ray cluster at {address}: {str(error).strip().splitlines()[0]}") from None
