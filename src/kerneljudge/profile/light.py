"""The speed of light: the least time that a problem's work allows under a device's ceilings."""

from kerneljudge.judge.candidate import Candidate
from kerneljudge.judge.judge import BLANK_PROBLEM, DEFAULT_SETTINGS, Judge
from kerneljudge.profile.records import Ceilings, SpeedOfLight, Work
from kerneljudge.profile.specs import gpu_specs, rated_ceilings
from kerneljudge.profile.store import remembered
from kerneljudge.profile.subject import Subject


def speed_of_light(work: Work, ceilings: Ceilings, call_us: float) -> SpeedOfLight:
    # Tensor cores run beside the other units, so the two times overlap.
    vector_s = sum(flops / _rate(ceilings, unit) for unit, flops in work.flops.items() if unit in ("fp32", "fp64"))
    all_s = sum(flops / _rate(ceilings, unit) for unit, flops in work.flops.items())
    compute_us = 1e6 * max(vector_s, all_s - vector_s)
    memory_us = 1e6 * work.compulsory_bytes / ceilings.bytes_per_s
    least_us = max(compute_us, memory_us)
    return SpeedOfLight(
        flops=sum(work.flops.values()),
        compulsory_bytes=work.compulsory_bytes,
        compute_us=compute_us,
        memory_us=memory_us,
        least_us=least_us,
        reached_pct=100 * min(least_us / call_us, 1),
        exceeded=call_us < least_us,
    )


def _rate(ceilings: Ceilings, unit: str) -> float:
    """A type without a unit of its own runs on the ordinary one."""
    rates = ceilings.flops_per_s
    return rates.get(unit) or rates["fp64" if unit == "fp64_tensor" else "fp32"]


def problem_work(subject: Subject) -> Work:
    def count() -> Work:
        with subject.reference.staged() as meter:
            return Work.model_validate(meter.ask("count_work"))

    return remembered(Work, subject.judge.device, subject.problem_key, count)


def device_ceilings(judge: Judge) -> Ceilings:
    rated = judge.device.kind == "cuda" and rated_ceilings(judge.device, gpu_specs(judge))
    return rated or measured_ceilings(judge)


def measured_ceilings(judge: Judge) -> Ceilings:
    def measure() -> Ceilings:
        nothing = Subject(judge, BLANK_PROBLEM, Candidate(source=""), DEFAULT_SETTINGS).reference
        with nothing.loaded() as meter, meter.holding("exclusive"):
            return Ceilings.model_validate(meter.ask("measure_ceilings"))

    return remembered(Ceilings, judge.device, None, measure)
