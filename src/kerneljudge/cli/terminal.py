"""Printing for people: text from a candidate or a model stays text, and long work shows that it lives."""

import re

from rich.console import Console
from rich.status import Status
from rich.text import Text


def printable(text: str) -> str:
    """Without the control characters through which a model's text could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


class Results:
    """Results on standard output, under a line of progress on standard error that only a terminal shows."""

    def __init__(self, doing: str, total: int) -> None:
        self._doing, self._total, self._done = doing, total, 0
        self._status = Status(self._progress(), console=Console(stderr=True))

    def __enter__(self) -> "Results":
        self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._status.stop()

    def print(self, text: str) -> None:
        self._done += 1
        # A live display takes standard output over while it runs.
        self._status.stop()
        print(text, flush=True)
        self._status.update(self._progress())
        self._status.start()

    def _progress(self) -> Text:
        return Text(self._doing if self._total == 1 else f"{self._doing}: {self._done} of {self._total} done")
