"""Workers that have already started their device, so that no verdict waits for that."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from kerneljudge.common.errors import UserError
from kerneljudge.judge.failures import FailureError
from kerneljudge.judge.verdict import Status
from kerneljudge.workers.channel import ChannelError
from kerneljudge.workers.devices import Device
from kerneljudge.workers.forkserver import ForkServer, Job, Worker
from kerneljudge.workers.leases import Lease

# A new problem takes three at once: its referee, its reference's runner and a candidate's.
_SPARES = 3
_START_TIMEOUT_S = 120


class WorkerPool:
    def __init__(self, device: Device, readable: Callable[[], Sequence[Path]], *, sandbox: bool) -> None:
        self._device, self._readable, self._sandbox = device, readable, sandbox
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(64, "kerneljudge-worker")
        self._spares: deque[Future[Worker]] = deque()
        self._closed = self._has_triton = False
        self._start_server()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._server.close()
            self._discard_spares()
        self._threads.shutdown()

    def expect(self, source: str) -> None:
        """Import Triton once for all runners, but only if a candidate is going to need it."""
        with self._lock:
            if "triton" in source and not self._has_triton:
                self._has_triton = True
                self._server.preload("kerneljudge.judge.preload:preload_triton")
                self._discard_spares()

    def take(self) -> Worker:
        """Call this without a lease, since starting a worker takes one."""
        with self._lock:
            if self._closed:
                raise self._server.stopped()
            if not self._server.is_alive():
                self._discard_spares()
                self._server.close()
                self._start_server()
            self._top_up()
            spare = self._spares.popleft()
        return spare.result()

    def top_up(self) -> None:
        with self._lock:
            if not self._closed:
                self._top_up()

    def retire(self, worker: Worker) -> Future[None]:
        """Close it in the background: giving a GPU context back takes a while, and disturbs timings."""

        def close() -> None:
            with contextlib.closing(worker), Lease(self._device).holding(None if self._closed else "shared"):
                worker.close()

        try:
            return self._threads.submit(close)
        except RuntimeError:
            close()
            closed: Future[None] = Future()
            closed.set_result(None)
            return closed

    def _start_server(self) -> None:
        self._server = ForkServer(["kerneljudge.judge.preload:preload"], sandbox=self._sandbox)
        self._has_triton = False

    def _top_up(self) -> None:
        while len(self._spares) < _SPARES:
            self._spares.append(self._threads.submit(self._start_worker, self._server))

    def _discard_spares(self) -> None:
        while self._spares:
            self._spares.pop().add_done_callback(lambda spare: spare.exception() or self.retire(spare.result()))

    def _start_worker(self, server: ForkServer) -> Worker:
        environment = {"CUDA_VISIBLE_DEVICES": self._device.uuid or ""}
        job = Job(
            "kerneljudge.judge.worker:main",
            readable=self._readable(),
            environment=environment,
            gpu=self._device.kind == "cuda",
        )
        return start_device(server.spawn(job), self._device)


def start_device(worker: Worker, device: Device) -> Worker:
    """The worker is closed if that fails."""
    try:
        worker.wait_until_started()
        with Lease(device).holding("shared"):
            worker.channel.send({"device": device.kind})
            error = worker.channel.receive(timeout_s=_START_TIMEOUT_S).get("error")
        if error:
            raise UserError(f"PyTorch cannot use the GPU: {error}")
    except (ChannelError, TimeoutError):
        with contextlib.closing(worker):
            message = f"A worker {worker.kill()} as it started. {worker.output(last_bytes=600)}"
        raise FailureError(Status.JUDGE_ERROR, message.strip()) from None
    except BaseException:
        worker.close()
        raise
    return worker
