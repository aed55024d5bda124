"""Drawing a problem's inputs, on the device where it allows that."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from kerneljudge.problems.loading import LoadedProblem
from kerneljudge.problems.seeds import derive, seed_everything, seed_torch
from kerneljudge.problems.trees import map_tensors, tensors
from kerneljudge.problems.variations import Variation, VaryingSources

_LARGEST_FLOAT_INDEX_TENSOR = 1 << 24


@dataclass(frozen=True)
class Draw:
    seed: int
    variation: Variation = Variation.AS_WRITTEN
    # The one source to vary, counted from 0; None varies all.
    only: int | None = None
    jitter: bool = False
    # Leave the problem's generators and devices alone, which gives KernelBench's very values.
    verbatim: bool = False

    @property
    def varies(self) -> bool:
        return self.variation != Variation.AS_WRITTEN

    def __str__(self) -> str:
        return str(self.variation) + ("" if self.only is None else f" in random tensor {self.only + 1}")


class OutOfDomainError(Exception):
    """A variation has made indices that the problem itself would never make."""


class InputSource:
    def __init__(self, problem: LoadedProblem, device: torch.device, dtype: torch.dtype | None) -> None:
        # How many random tensors the last draw made.
        self.sources = 0
        self._problem, self._device, self._dtype = problem, device, dtype
        self._draws_on_device = device.type != "cpu"

    def draw(self, draw: Draw) -> list[Any]:
        inputs = self._draw(draw)
        if draw.varies and any(map(holds_whole_numbers, tensors(inputs))):
            written = tensors(self._draw(replace(draw, variation=Variation.AS_WRITTEN)))
            for varied, original in zip(tensors(inputs), written, strict=True):
                if holds_whole_numbers(original) and _exceeds_range(varied, original):
                    raise OutOfDomainError("it moves whole-number inputs out of their range")
        return inputs

    def _draw(self, draw: Draw) -> list[Any]:
        if self._draws_on_device and not draw.verbatim:
            try:
                with self._device:
                    return self._call(draw)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError):
                # It may mix in NumPy or other CPU tensors. If it works there, it stays there.
                inputs = self._call(draw)
                self._draws_on_device = False
                return inputs
        return self._call(draw)

    def _call(self, draw: Draw) -> list[Any]:
        seed_everything(draw.seed)
        varying = VaryingSources(draw.variation, derive(draw.seed, "variation") // 2, draw.only)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._problem.helper.drawing(derive(draw.seed, "sizes") if draw.jitter else None))
            if not draw.verbatim:
                stack.enter_context(varying)
                stack.enter_context(mock.patch.object(torch, "manual_seed", lambda seed: _reseed(draw.seed, seed)))
            inputs = self._problem.get_inputs()
        if not isinstance(inputs, list | tuple):
            raise TypeError(f"get_inputs must return a list of arguments, not {type(inputs).__name__}")
        self.sources = varying.sources
        return list(map_tensors(lambda tensor: place(tensor.detach(), self._device, self._dtype), inputs))


def place(tensor: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    """On the device, and cast to the chosen precision unless it holds integers."""
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def holds_whole_numbers(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_complex() or tensor.dtype == torch.bool or tensor.numel() == 0:
        return False
    if not tensor.is_floating_point():
        return True
    return tensor.numel() <= _LARGEST_FLOAT_INDEX_TENSOR and not tensor.float().frac().any()


def _exceeds_range(varied: Tensor, original: Tensor) -> bool:
    varied, original = varied.double(), original.double()
    return varied.numel() > 0 and bool(varied.min() < original.min() or varied.max() > original.max())


def _reseed(draw_seed: int, problem_seed: int) -> torch.Generator:
    """A problem that fixes its own seed still gets fresh values in each draw."""
    seed_torch(derive(draw_seed, problem_seed))
    return torch.default_generator
