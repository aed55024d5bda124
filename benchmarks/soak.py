"""Whether memory and open files stay flat over many verdicts.

python benchmarks/soak.py --verdicts 1000
"""

import argparse
import contextlib
from collections import Counter

import psutil

from kerneljudge import Judge, Settings

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2

get_inputs, get_init_inputs = lambda: [torch.randn(64, 64)], list
"""
FORWARDS = ("x + x", "x + x + 1", "x @ x[0, :3]", "__import__('os').abort()", "x +")
REPORTS = 5


def usage() -> str:
    supervisor = psutil.Process()
    memory = files = 0
    workers = supervisor.children(recursive=True)
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            memory += worker.memory_full_info().pss
            files += worker.num_fds()
    return (
        f"supervisor {supervisor.memory_info().rss / 1e6:.0f} MB, {supervisor.num_fds()} files, "
        f"{supervisor.num_threads()} threads; {len(workers)} other processes {memory / 1e6:.0f} MB, {files} files"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verdicts", type=int, default=1000)
    count = parser.parse_args().verdicts
    statuses = Counter()
    with Judge() as judge:
        for number in range(1, count + 1):
            source = (
                f"class ModelNew(Model):\n    def forward(self, x):\n        return {FORWARDS[number % 5]}  # {number}"
            )
            statuses[judge.evaluate(PROBLEM, source, Settings(allow_pytorch_only=True)).status.value] += 1
            if number % (count // REPORTS) == 0:
                print(f"after {number}: {usage()}", flush=True)
    print(dict(statuses))


if __name__ == "__main__":
    main()
