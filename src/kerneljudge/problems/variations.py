"""Ways to vary inputs at their source, so that what a problem builds from them keeps its structure."""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SOURCES = frozenset({torch.rand, torch.randn, torch.rand_like, torch.randn_like})
_ROW_SCALE_OCTAVES = (-3.0, 2.0)


class Variation(StrEnum):
    AS_WRITTEN = "as written"
    SIGNS = "random signs"
    LARGER = "times 3"
    ROW_SCALES = "a scale per row"
    ROW_SIGNS = "a sign per row"


class VaryingSources(TorchFunctionMode):
    """Applies a variation to each `torch.rand` and `torch.randn` result, or to the one numbered `only`."""

    def __init__(self, variation: Variation, seed: int, only: int | None) -> None:
        super().__init__()
        self.sources = 0
        self._variation, self._seed, self._only = variation, seed, only

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # A generator with a fixed seed would give the same values in every trial.
        result = func(*args, **{name: value for name, value in (kwargs or {}).items() if name != "generator"})
        if func in _SOURCES:
            if self._variation != Variation.AS_WRITTEN and self._only in (None, self.sources):
                # A generator of its own leaves the problem's later draws as they would have been.
                generator = torch.Generator(result.device).manual_seed(self._seed + self.sources)
                _vary(result.detach(), self._variation, generator)
            self.sources += 1
        return result


def _vary(values: Tensor, variation: Variation, generator: torch.Generator) -> None:
    if values.is_complex():
        values = torch.view_as_real(values)
    rows = (*values.shape[:-1], 1) if values.dim() > 1 else values.shape

    def signs(shape: Sequence[int]) -> Tensor:
        return torch.randint(2, shape, dtype=torch.int8, device=values.device, generator=generator).mul_(2).sub_(1)

    match variation:
        case Variation.SIGNS:
            values.mul_(signs(values.shape))
        case Variation.LARGER:
            values.mul_(3)
        case Variation.ROW_SCALES:
            values.mul_(values.new_empty(rows).uniform_(*_ROW_SCALE_OCTAVES, generator=generator).exp2_())
        case Variation.ROW_SIGNS:
            values.abs_().mul_(signs(rows))
