"""Keeping courts warm between verdicts, and bounding how many sit at once."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from kerneljudge.judge.court import Court, Docket
from kerneljudge.judge.pool import WorkerPool
from kerneljudge.judge.request import Survey
from kerneljudge.workers.devices import Device
from kerneljudge.workers.leases import Lease

# On a GPU, some verdicts run their trials while another waits to be timed. On the CPU they would only fight.
_GPU_SEATS = 3
# An idle court holds two GPU contexts, about a gigabyte.
_GPU_BYTES_PER_IDLE_COURT = 8 << 30
_IDLE_CPU_COURTS = 4


class Courts:
    def __init__(self, device: Device, pool: WorkerPool) -> None:
        self._device, self._pool = device, pool
        self._seats = _GPU_SEATS if device.kind == "cuda" else 1
        self._most_idle = (
            max(device.memory_bytes // _GPU_BYTES_PER_IDLE_COURT, 1) if device.memory_bytes else _IDLE_CPU_COURTS
        )
        self._free_seats = threading.Semaphore(self._seats)
        self._queue, self._lock = threading.Lock(), threading.Lock()
        self._idle: list[Court] = []
        self._surveys: dict[Docket, Future[Survey]] = {}
        self._threads = ThreadPoolExecutor(self._seats, "kerneljudge-court")

    def close(self) -> None:
        self._threads.shutdown()
        self._evict(keep=0)

    def survey(self, docket: Docket, timeout_s: float, *, alone: bool = False) -> Future[Survey]:
        """Open a court in the background, unless one is open: that overlaps the candidate's build."""

        def open_court() -> Survey:
            with self.sitting(docket, Lease(self._device), timeout_s, alone=alone) as court:
                return court.survey

        with self._lock:
            known = self._surveys.get(docket)
            if known is None or (known.done() and known.exception()):
                known = self._surveys[docket] = self._threads.submit(open_court)
            return known

    @contextlib.contextmanager
    def sitting(self, docket: Docket, lease: Lease, timeout_s: float, *, alone: bool) -> Iterator[Court]:
        """`alone` waits until no other court sits, and closes the idle ones, for their memory."""
        with self._seated(self._seats if alone else 1, lease):
            with self._lock:
                court = next((court for court in reversed(self._idle) if court.docket == docket), None)
                if court:
                    self._idle.remove(court)
            if alone:
                wait(self._evict(keep=0))
            court = court or Court(docket, self._pool)
            try:
                if not court.is_sound:
                    court.open(lease, timeout_s)
                yield court
            finally:
                if court.is_sound:
                    with self._lock:
                        self._idle.append(court)
                else:
                    court.close()
                    with self._lock:
                        self._surveys.pop(docket, None)
                self._evict(keep=self._most_idle)

    @contextlib.contextmanager
    def _seated(self, seats: int, lease: Lease) -> Iterator[None]:
        start = time.monotonic()
        with contextlib.ExitStack() as taken:
            with self._queue:
                for _ in range(seats):
                    taken.enter_context(self._free_seats)
            lease.waited_s += time.monotonic() - start
            yield

    def _evict(self, keep: int) -> list[Future[None]]:
        with self._lock:
            surplus = max(len(self._idle) - keep, 0)
            evicted, self._idle = self._idle[:surplus], self._idle[surplus:]
            still_open = {court.docket for court in self._idle}
            for court in evicted:
                if court.docket not in still_open:
                    self._surveys.pop(court.docket, None)
        return [closing for court in evicted for closing in court.close()]
