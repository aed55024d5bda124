"""Constructing a model so that both sides get the same weights, and none of them is a known constant.

Weights vary at their source, while the constructor runs. So a constructor may rename, transpose, fuse
or fold them, and still hold the same numbers as the reference.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from kerneljudge.problems.inputs import place
from kerneljudge.problems.loading import LoadedProblem
from kerneljudge.problems.modes import EagerDispatchMode
from kerneljudge.problems.seeds import derive, seed_everything
from kerneljudge.problems.trees import map_tensors, tensors

# Never near zero, so that a kernel which ignores a scalar weight can't be right by luck.
_NOISE_RANGE = (0.05, 0.15)
# Buffers that training changes. Other constant buffers, such as masks, are part of the mathematics.
_LEARNED_BUFFERS = frozenset({"running_mean", "running_var"})

aten = torch.ops.aten
_FILLS = (aten.fill_, aten.zero_, aten.copy_)
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)


class _Perturbation(EagerDispatchMode):
    """Adds noise to each constant weight, keyed by its size, its value and its order among its like."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seen: Counter[tuple[str, int, float]] = Counter()
        self._seed = seed
        # Holding the tensors keeps their addresses from being used again.
        self._weights: dict[int, tuple[str, Tensor]] = {}
        # Scalars computed from weights. They look constant, but hold their noise already.
        self._derived: dict[int, Tensor] = {}

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _ALLOCATIONS and _is_dense_float(result):
            # Fresh memory may hold zeros, which would look like a constant weight.
            _first(result).fill_(torch.nan)
        elif func.overloadpacket in _FILLS and _is_dense_float(result) and result.data_ptr() in self._weights:
            kind, weight = self._weights[result.data_ptr()]
            if result.numel() == weight.numel() and (func.overloadpacket != aten.copy_ or result.numel() > 1):
                self._perturb(kind, result)
        elif isinstance(result, Tensor) and _is_dense_float(result) and result.numel() == 1:
            sources = {tensor.data_ptr() for tensor in tensors(args) if _is_dense_float(tensor)}
            if sources & (self._weights.keys() | self._derived.keys()):
                self._derived[result.data_ptr()] = result.detach()
        return result

    def on_parameter(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        self._register("parameter", parameter)

    def on_buffer(self, module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if name in _LEARNED_BUFFERS:
            self._register("buffer", buffer)

    def _register(self, kind: str, weight: Tensor | None) -> None:
        if weight is None or nn.parameter.is_lazy(weight) or not _is_dense_float(weight):
            return
        if weight.data_ptr() not in self._weights and weight.data_ptr() not in self._derived:
            self._weights[weight.data_ptr()] = kind, weight.detach()
            self._perturb(kind, weight)

    def _perturb(self, kind: str, weight: Tensor) -> None:
        values = weight.detach()
        value = _first(values).item()
        if math.isnan(value) or not (values == value).all():
            return
        # Rounded, since two ways to compute one constant may differ in the last place.
        like = (kind, values.numel(), float(f"{value:.4g}"))
        generator = torch.Generator().manual_seed(derive(self._seed, like, self.seen[like]))
        self.seen[like] += 1
        size = torch.empty(values.shape, dtype=torch.float32, device="cpu").uniform_(*_NOISE_RANGE, generator=generator)
        noise = size * (2 * torch.randint(2, values.shape, generator=generator, device="cpu") - 1)
        (values.mul_ if value else values.add_)((noise + bool(value)).to(values.device))


class Constructor:
    """Builds models on the CPU, as KernelBench does, and then moves them."""

    def __init__(self, problem: LoadedProblem, device: torch.device, dtype: torch.dtype | None) -> None:
        # Whether the last model had a weight that started constant.
        self.perturbed_any = False
        self._problem, self._device, self._dtype = problem, device, dtype

    def construct(
        self, model_class: Callable[..., Any], seed: int, *, perturb: bool, by_name: Mapping[str, Tensor] | None = None
    ) -> Any:
        """`by_name` is copied into weights of the same name and shape: as they are attached, and again after."""
        seed_everything(seed)
        arguments = map_tensors(self._place, self._problem.get_init_inputs())
        seed_everything(seed)
        perturbation = _Perturbation(seed)
        with contextlib.ExitStack() as stack:
            if perturb:
                stack.enter_context(perturbation)
                stack.enter_context(hooks.register_module_parameter_registration_hook(perturbation.on_parameter))
                stack.enter_context(hooks.register_module_buffer_registration_hook(perturbation.on_buffer))
            if by_name:
                stack.enter_context(_copying_as_attached(model_class, by_name))
            model = model_class(*arguments)
        self.perturbed_any = bool(perturbation.seen)
        if isinstance(model, nn.Module):
            _copy(model.state_dict(), by_name or {})
            model = model.to(self._device)
            if self._dtype:
                model = model._apply(self._place)
        return model

    def _place(self, tensor: Tensor) -> Tensor:
        return place(tensor, self._device, self._dtype)


def namesakes(state: Mapping[str, Tensor], by_name: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    for name, own in state.items():
        if isinstance(own, Tensor) and name in by_name and by_name[name].shape == own.shape:
            yield own, by_name[name]


def _copy(state: Mapping[str, Tensor], by_name: Mapping[str, Tensor]) -> None:
    for own, given in namesakes(state, by_name):
        own.detach().copy_(given)


@contextlib.contextmanager
def _copying_as_attached(model_class: Callable[..., Any], by_name: Mapping[str, Tensor]) -> Iterator[None]:
    def on_attach(module: nn.Module, name: str, attached: Tensor | nn.Module | None) -> None:
        if type(module) is model_class and attached is not None:
            is_module = isinstance(attached, nn.Module)
            _copy(attached.state_dict(prefix=f"{name}.") if is_module else {name: attached}, by_name)  # type: ignore

    with (
        hooks.register_module_parameter_registration_hook(on_attach),
        hooks.register_module_buffer_registration_hook(on_attach),
        hooks.register_module_module_registration_hook(on_attach),
    ):
        yield


def _is_dense_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel() > 0 and not tensor.is_meta


def _first(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((), ())
