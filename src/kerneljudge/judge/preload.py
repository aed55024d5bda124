"""What the fork server imports, so that no worker has to. Nothing here may start CUDA."""

import contextlib
import importlib
from unittest import mock

# Triton imports these only as it compiles.
_TRITON_MODULES = ("triton.compiler.code_generator", "triton.backends.nvidia.driver", "triton.language.extra.cuda")


def preload() -> None:
    # As it is imported it asks whether there is a GPU, and asking makes CUDA unusable after a fork.
    with mock.patch("torch.cuda.is_available", return_value=True):
        importlib.import_module("torch.utils.cpp_extension")
    for name in ("kerneljudge.judge.worker", "numpy.random", "torch.utils._device"):
        importlib.import_module(name)
    importlib.import_module("kerneljudge.judge.request").Findings.model_rebuild()


def preload_triton() -> None:
    with contextlib.suppress(ImportError):
        # The key is a hash of Triton's large library, which every runner would otherwise read.
        importlib.import_module("triton.runtime.cache").triton_key()
        for name in _TRITON_MODULES:
            importlib.import_module(name)
