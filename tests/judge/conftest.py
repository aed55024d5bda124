import textwrap

import pytest

from kerneljudge.judge.settings import Settings

HEADER = "import torch\nfrom torch import nn\nimport torch.nn.functional as F\n"


def _class(name, forward, init):
    init, forward = (textwrap.indent(textwrap.dedent(body).strip() or "pass", " " * 8) for body in (init, forward))
    return (
        f"class {name}(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{init}\n"
        f"    def forward(self, x, y=None):\n{forward}\n"
    )


class Sources:
    """Writes problems and candidates from the bodies of their methods."""

    @staticmethod
    def problem(forward, inputs="torch.randn(64, 96)", init=""):
        tail = f"def get_inputs():\n    return [{inputs}]\ndef get_init_inputs():\n    return []\n"
        return HEADER + _class("Model", forward, init) + tail

    @staticmethod
    def candidate(forward, init="", top=""):
        return HEADER + textwrap.dedent(top) + "\n" + _class("ModelNew", forward, init)


@pytest.fixture(scope="session")
def sources():
    return Sources


@pytest.fixture(params=["judge", pytest.param("gpu_judge", marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def any_judge(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def verdict_on(any_judge):
    """Judges plain PyTorch, which needs no build, with a fixed seed."""

    def evaluate(problem, candidate, *, timed=False, **settings):
        settings = Settings(**{"allow_pytorch_only": True, "seed": 1} | settings)
        return any_judge.evaluate(problem, candidate, settings, timed=timed)

    return evaluate
