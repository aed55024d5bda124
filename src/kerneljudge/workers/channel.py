"""JSON messages between processes, with open files attached. Nothing is ever unpickled."""

import json
import os
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any, Self

Message = dict[str, Any]

MESSAGE_LIMIT_BYTES = 64 << 20
_MOST_FILES = 8
_HEADER = struct.Struct("<I")


class ChannelError(Exception):
    """The other side is gone, or does not speak the protocol."""


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    @classmethod
    def adopt(cls, descriptor: int) -> Self:
        return cls(socket.socket(fileno=descriptor))

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message, files: Sequence[int] = (), *, timeout_s: float | None = None) -> None:
        body = json.dumps(message).encode()
        packet = _HEADER.pack(len(body)) + body
        try:
            self._socket.settimeout(timeout_s)
            sent = socket.send_fds(self._socket, [packet], files) if files else 0
            if sent < len(packet):
                self._socket.sendall(packet[sent:])
        except TimeoutError:
            raise
        except OSError as error:
            raise ChannelError("closed") from error

    def receive(self, *, timeout_s: float | None = None) -> Message:
        message, files = self.receive_with_files(timeout_s=timeout_s)
        for descriptor in files:
            os.close(descriptor)
        return message

    def receive_with_files(self, *, timeout_s: float | None = None) -> tuple[Message, list[int]]:
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        files: list[int] = []
        try:
            (size,) = _HEADER.unpack(self._read(_HEADER.size, deadline, files))
            if size > MESSAGE_LIMIT_BYTES:
                raise ChannelError("sent too long a message")
            try:
                message = json.loads(self._read(size, deadline, None))
            except (ValueError, RecursionError):
                message = None
            if not isinstance(message, dict):
                raise ChannelError("sent something that is not a message")
        except BaseException:
            for descriptor in files:
                os.close(descriptor)
            raise
        return message, files

    def spin(self, seconds: float) -> None:
        """Wait for a message without sleeping: waking from sleep costs tens of microseconds and cold caches."""
        poller = select.poll()
        poller.register(self, select.POLLIN)
        deadline = time.monotonic() + seconds
        while not poller.poll(0) and time.monotonic() < deadline:
            os.sched_yield()

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int, deadline: float | None, files: list[int] | None) -> bytes:
        parts = []
        while size:
            try:
                self._socket.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-6))
                if files is None:
                    part = self._socket.recv(min(size, 1 << 20))
                else:
                    part, attached, _, _ = socket.recv_fds(self._socket, size, _MOST_FILES)
                    files += attached
            except TimeoutError:
                raise
            except OSError as error:
                raise ChannelError("closed") from error
            if not part:
                raise ChannelError("closed")
            parts.append(part)
            size -= len(part)
        return b"".join(parts)


def readable(channels: Sequence[Channel], timeout_s: float | None) -> list[Channel]:
    """Those that have a message or are closed; none if the time runs out."""
    poller = select.poll()
    for channel in channels:
        if channel.fileno() < 0:
            return [channel]
        poller.register(channel, select.POLLIN)
    ready = {descriptor for descriptor, _ in poller.poll(None if timeout_s is None else max(timeout_s, 0) * 1000)}
    return [channel for channel in channels if channel.fileno() in ready]
