"""The tools that describe the device, and what a kernel does on it."""

from collections import defaultdict

from kerneljudge.agent.tool import Arguments, KernelChoice, Tool, judged
from kerneljudge.agent.trajectory import ToolResult
from kerneljudge.agent.workbench import Workbench
from kerneljudge.judge.verdict import Trace

LISTED_KERNELS = 8
NAME_CHARS = 90


def get_gpu_specs(bench: Workbench, arguments: Arguments) -> ToolResult:
    """Describe the device that kernels run on."""
    facts = bench.judge.device.model_dump(exclude={"uuid"}, exclude_none=True)
    return ToolResult(text="\n".join(f"{name}: {value}" for name, value in facts.items()))


def profile_kernel(bench: Workbench, arguments: KernelChoice) -> ToolResult:
    """Show where the time of one call goes, for a correct kernel and for the reference."""
    revision = arguments.pick(bench)
    verdict = revision.verdict or bench.evaluate(revision)
    result = judged(revision, verdict)
    traces = {"Yours": verdict.candidate_trace, "The reference": verdict.reference_trace}
    tables = [_table(side, trace) for side, trace in traces.items() if trace]
    return result.model_copy(update={"text": "\n\n".join([result.text, *tables])})


def _table(side: str, trace: Trace) -> str:
    durations_us = defaultdict(list)
    for launch in trace.launches:
        durations_us[launch.name].append(launch.duration_us)
    longest = sorted(durations_us.items(), key=lambda item: -sum(item[1]))[:LISTED_KERNELS]
    total_us = sum(launch.duration_us for launch in trace.launches)
    rows = [f"{sum(times):10.1f} µs  {len(times)} x {name[:NAME_CHARS]}" for name, times in longest]
    return "\n".join([f"{side}: {total_us:.1f} µs in {len(trace.launches)} launch(es)", *rows])


TOOLS = (Tool(get_gpu_specs), Tool(profile_kernel))
