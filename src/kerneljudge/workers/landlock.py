"""Which files a process may open, through Landlock (`man 7 landlock`). It needs no privilege."""

import os
import stat
import struct
from collections.abc import Iterable

from kerneljudge.workers import linux

# Before version 3 (Linux 6.2), any readable file could be truncated.
OLDEST_VERSION = 3
SCOPED_VERSION = 6

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PATH_BENEATH = 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_EVERYTHING = (1 << 15) - 1
_READING = _EXECUTE | _READ_FILE | _READ_DIR
_APPLY_TO_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SCOPE_SOCKETS_AND_SIGNALS = 3


def version() -> int:
    return linux.call("syscall", _CREATE_RULESET, None, 0, 1)


def restrict(readable: Iterable[str], writable: Iterable[str]) -> None:
    """Deny every other path, and tracing or reading other processes, to this process and its children."""
    attributes = struct.pack("=QQQ", _EVERYTHING, 0, _SCOPE_SOCKETS_AND_SIGNALS if version() >= SCOPED_VERSION else 0)
    ruleset = linux.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for path in readable:
            _allow(ruleset, path, _READING)
        for path in writable:
            _allow(ruleset, path, _EVERYTHING)
        linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, access: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            access &= _APPLY_TO_FILES
        linux.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0)
    finally:
        os.close(descriptor)
