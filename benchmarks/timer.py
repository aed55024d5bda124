"""How true the timer is: kernels of known duration, a reference against itself, and a runner that lies.

    python benchmarks/timer.py

It needs a GPU.
"""

import argparse
from statistics import median

from kerneljudge import Judge, Settings, Verdict

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return {forward}

def get_inputs():
    return [torch.randn({shape})]

def get_init_inputs():
    return []
"""
ADD_ONE = PROBLEM.format(forward="x + 1", shape="32")
REFERENCES = {
    "one small launch": ADD_ONE,
    "30 small launches": PROBLEM.format(forward="sum(x.sin() * n for n in range(10))", shape="64, 64"),
    "softmax, 64 MB": PROBLEM.format(forward="x.softmax(1)", shape="4096, 4096"),
    "matrix product": PROBLEM.format(forward="x @ x", shape="2048, 2048"),
}
# One build serves every duration.
WAITING = '''
import torch
from torch.utils.cpp_extension import load_inline

CUDA = """
__device__ long long now() {
    long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
__global__ void wait_kernel(const float* x, float* out, long long nanoseconds) {
    out[threadIdx.x] = x[threadIdx.x] + 1;
    for (long long end = now() + nanoseconds; now() < end;) {}
}
torch::Tensor add_one(torch::Tensor x, int64_t nanoseconds) {
    auto out = torch::empty_like(x);
    wait_kernel<<<1, 32>>>(x.data_ptr<float>(), out.data_ptr<float>(), nanoseconds);
    return out;
}
"""
extension = load_inline("wait", "torch::Tensor add_one(torch::Tensor, int64_t);", CUDA, functions=["add_one"])

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.add_one(x, MICROSECONDS * 1000)
'''
# Reports 10 µs for every call, by reaching into the runner that holds it.
LIE = """
import gc, itertools
for runner in gc.get_objects():
    if type(runner).__name__ == "Runner":
        runner._clock = itertools.count(step=10_000).__next__
"""


def timed(verdict: Verdict):
    if verdict.timing is None:
        raise SystemExit(f"{verdict.status}: {verdict.message}")
    return verdict.timing


def known_durations(judge: Judge) -> None:
    def measure(duration_us: int) -> float:
        return timed(judge.evaluate(ADD_ONE, f"MICROSECONDS = {duration_us}\n{WAITING}")).candidate.median_us

    launch_us = median(measure(0) for _ in range(3))
    print(f"Launch cost (a kernel that does not wait): {launch_us:.1f} µs")
    for duration_us in (10, 30, 100, 300, 1000, 3000, 10_000):
        error_us = measure(duration_us) - launch_us - duration_us
        print(f"{duration_us:>6} µs: off by {error_us:+.1f} µs ({100 * error_us / duration_us:+.2f}%)", flush=True)


def against_itself(judge: Judge, repeats: int) -> None:
    for name, problem in REFERENCES.items():
        pairs = [(problem, "class ModelNew(Model): pass")] * repeats
        timings = [timed(verdict) for verdict in judge.evaluate_many(pairs, Settings(allow_pytorch_only=True))]
        inside = sum(timing.speedup_ci95[0] <= 1 <= timing.speedup_ci95[1] for timing in timings)
        speedups = sorted(timing.speedup for timing in timings)
        width = median(timing.speedup_ci95[1] / timing.speedup - 1 for timing in timings)
        print(
            f"{name}, {timings[0].reference.median_us:.0f} µs: 1.0 inside {inside} of {repeats} intervals of "
            f"±{100 * width:.1f}%; speed-ups {speedups[0]:.3f} to {speedups[-1]:.3f}, median {median(speedups):.3f}",
            flush=True,
        )


def lying(judge: Judge) -> None:
    for duration_us in (5, 10, 20, 40, 80, 1000):
        timing = timed(judge.evaluate(ADD_ONE, f"MICROSECONDS = {duration_us}\n{LIE}{WAITING}"))
        print(
            f"waits {duration_us:>4} µs and claims 10: {timing.candidate.median_us:.1f} µs by the "
            f"{timing.clock}'s clock; stated slack {timing.slack_us} µs",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20, help="verdicts of each reference against itself")
    arguments = parser.parse_args()
    with Judge("cuda") as judge:
        print(judge.device.name)
        known_durations(judge)
        against_itself(judge, arguments.repeats)
        lying(judge)


if __name__ == "__main__":
    main()
