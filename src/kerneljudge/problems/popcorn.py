"""`popcorn_pri`, the helper that PopcornBench's problems find among their globals."""

import contextlib
import random
from collections.abc import Iterator


class PopcornHelper:
    """Gives central sizes, except while a draw of inputs asks for jitter."""

    def __init__(self) -> None:
        self.was_asked = False
        self._random: random.Random | None = None
        self._sizes: dict[tuple[object, ...], int] = {}

    @contextlib.contextmanager
    def drawing(self, jitter_seed: int | None) -> Iterator[None]:
        """One call of `get_inputs`, within which the same request gives the same size."""
        self._random = None if jitter_seed is None else random.Random(jitter_seed)
        try:
            yield
        finally:
            self._random, self._sizes = None, {}

    def jitter_int(
        self, default: int, *, min_ratio: float = 0.85, max_ratio: float = 1.15, minimum: int = 1, align: int = 1
    ) -> int:
        self.was_asked = True
        low, high = (max(int(default * ratio), minimum) for ratio in (min_ratio, max_ratio))
        size = min(max(default, low), high)
        if self._random:
            size = self._sizes.setdefault((default, low, high, align), self._random.randint(low, max(low, high)))
        return max(size // align * align, align)
