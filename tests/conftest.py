import os
from pathlib import Path

import pytest

from kerneljudge.workers.devices import find_devices

HAS_GPU = find_devices()[0].kind == "cuda"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for the whole run, so that the one-time set-up is paid once. KERNELJUDGE_CACHE keeps it."""
    base = tmp_path_factory.getbasetemp()
    run_folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    return Path(os.environ.setdefault("KERNELJUDGE_CACHE", str(run_folder / "cache")))


@pytest.fixture(scope="session")
def judge(shared_cache):
    from kerneljudge.judge.judge import Judge

    with Judge("cpu") as cpu_judge:
        yield cpu_judge


@pytest.fixture(scope="session")
def gpu_judge(shared_cache):
    from kerneljudge.judge.judge import Judge

    with Judge("cuda") as cuda_judge:
        yield cuda_judge
