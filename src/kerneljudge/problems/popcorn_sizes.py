"""The part of `popcorn_pri` that chooses sizes."""

import contextlib
import os
import random
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

Option = TypeVar("Option")

_SEQUENCE_NAMES = "seq_len sequence_length max_seq_len max_len length time_steps num_tokens context_length S_MAX"
# Sizes that the awkward mode makes odd, with the largest that each may become.
_ODD_CAPS = (
    dict.fromkeys(_SEQUENCE_NAMES.split(), 65536)
    | dict.fromkeys(("batch_size", "batch", "B", "bs"), 64)
    | dict.fromkeys(("M", "N", "K"), 8192)
)
_PAIR_ATTENTION_CAP = 65
_GRAPH_NAMES = ("num_nodes", "num_edges", "num_vertices")
_CHANNEL_NAMES = ("in_channels", "out_channels", "channels", "hidden_dim", "d_model", "dim")


class Sizes:
    """Gives central sizes, except while a draw of inputs asks for jitter."""

    def __init__(self) -> None:
        self.was_asked = False
        self._random: random.Random | None = None
        self._chosen: dict[object, Any] = {}

    @contextlib.contextmanager
    def drawing(self, jitter_seed: int | None) -> Iterator[None]:
        """One call of `get_inputs`, within which the same request gives the same size."""
        self._random = None if jitter_seed is None else random.Random(jitter_seed)
        try:
            yield
        finally:
            self._random, self._chosen = None, {}

    def jitter_int(
        self, default: int, *, min_ratio: float = 0.85, max_ratio: float = 1.15, minimum: int = 1, align: int = 1
    ) -> int:
        low = max(int(default * min_ratio), minimum)
        high = max(int(default * max_ratio), low)
        size = self._choose(range(low, high + 1), central=min(max(int(default), low), high))
        return max(size // align * align, align) if align > 1 else size

    def sample_input_mode(
        self, *, p_large_band: float | None = None, p_awkward: float | None = None, p_wide: float | None = None
    ) -> str:
        modes = ("large_band", "awkward", "wide")
        odds = (
            _setting(p_large_band, "P_LARGE_BAND", 0.6),
            _setting(p_awkward, "P_AWKWARD", 0.3),
            _setting(p_wide, "P_WIDE", 0.1),
        )
        if sum(odds) <= 0:
            return modes[0]
        return self._choose(modes, central=next(mode for mode, p in zip(modes, odds, strict=True) if p > 0), odds=odds)

    def trial_dim(
        self,
        center: int,
        name: str = "",
        *,
        mode: str | None = None,
        min_ratio: float | None = None,
        max_ratio: float | None = None,
        minimum: int = 1,
        align: int = 1,
        pair_attention: bool = False,
    ) -> int:
        mode = mode or self.sample_input_mode()
        if mode == "awkward":
            return _awkward(center, name, pair_attention)
        if mode == "wide":
            low, high = _setting(None, "JITTER_WIDE_MIN", 0.8), _setting(None, "JITTER_WIDE_MAX", 1.2)
        else:
            low, high = _setting(min_ratio, "JITTER_MIN", 0.9), _setting(max_ratio, "JITTER_MAX", 1.1)
        return self.jitter_int(center, min_ratio=low, max_ratio=high, minimum=minimum, align=align)

    def _choose(self, options: Sequence[Option], *, central: Option, odds: tuple[float, ...] | None = None) -> Option:
        self.was_asked = True
        if self._random is None:
            return central
        chosen: Option = self._chosen.setdefault((options, odds), self._random.choices(options, odds)[0])
        return chosen


def _awkward(center: int, name: str, pair_attention: bool) -> int:
    if name in _ODD_CAPS and center >= 2:
        is_pair = pair_attention and name in _SEQUENCE_NAMES.split()
        return min((center + 1) | 1, _PAIR_ATTENTION_CAP if is_pair else _ODD_CAPS[name])
    if name in _GRAPH_NAMES and center >= 2:
        return min(center + (3 if center % 2 else 1), 6144)
    if name in _CHANNEL_NAMES and center >= 32:
        return min(center + (7 if center % 16 else 8), 512)
    return center


def _setting(given: float | None, variable: str, default: float) -> float:
    if given is not None:
        return given
    try:
        return float(os.environ.get(f"POPCORN2_{variable}", default))
    except ValueError:
        return default
