"""The devices of this machine, found without starting CUDA."""

import os
import platform
from pathlib import Path
from typing import Any, Literal

import pynvml

from kerneljudge.common.errors import UserError
from kerneljudge.common.records import Record

DeviceKind = Literal["cpu", "cuda"]


class Device(Record):
    kind: DeviceKind
    name: str
    # The rest is None on the CPU.
    arch: str | None = None
    uuid: str | None = None
    driver: str | None = None
    memory_bytes: int | None = None


def find_devices(kind: DeviceKind | None = None) -> list[Device]:
    """The visible GPUs, or the CPU where it is asked for or there is no GPU."""
    if kind == "cpu":
        return [_cpu()]
    try:
        gpus, cause = _gpus(), "none is visible; see CUDA_VISIBLE_DEVICES"
    except pynvml.NVMLError as error:
        gpus, cause = [], f"the NVIDIA driver does not answer ({error})"
    if not gpus and kind == "cuda":
        raise UserError(f"no GPU: {cause}. Use --device cpu for C++ kernels")
    return gpus or [_cpu()]


def _cpu() -> Device:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return Device(kind="cpu", name=next(names, platform.machine()))


def _gpus() -> list[Device]:
    pynvml.nvmlInit()
    try:
        gpus = [_gpu(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()
    return visible(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))


def _gpu(handle: Any) -> Device:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Device(
        kind="cuda",
        name=pynvml.nvmlDeviceGetName(handle),
        arch=f"sm_{major}{minor}",
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        driver=pynvml.nvmlSystemGetDriverVersion(),
        memory_bytes=_memory_bytes(handle),
    )


def _memory_bytes(handle: Any) -> int | None:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError:
        # A GPU that shares the host's memory has no figure.
        return None


def visible(gpus: list[Device], selection: str | None) -> list[Device]:
    """CUDA's reading of CUDA_VISIBLE_DEVICES: indices or UUID prefixes, up to the first that names nothing."""
    if selection is None:
        return gpus
    chosen = []
    for word in map(str.strip, selection.split(",")):
        named = [
            gpu
            for index, gpu in enumerate(gpus)
            if word == str(index) or (word.startswith("GPU-") and str(gpu.uuid).startswith(word))
        ]
        if len(named) != 1:
            break
        chosen += named
    return chosen
