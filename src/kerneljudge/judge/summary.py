"""A verdict in words, for a person or a model."""

from kerneljudge.judge.verdict import Status, Times, Verdict


def summarise(verdict: Verdict) -> str:
    lines = [f"{verdict.status}: {verdict.message}"]
    if timing := verdict.timing:
        low, high = timing.speedup_ci95
        share = (
            ""
            if verdict.own_kernel_pct is None
            else f"; own kernels take {verdict.own_kernel_pct:.3g}% of its device time"
        )
        lines += [
            f"Speed-up {timing.speedup:.3g}x (95% interval {low:.3g}-{high:.3g}){share}.",
            f"Candidate: {_times(timing.candidate)}",
            f"Reference: {_times(timing.reference)}",
        ]
        if timing.clock == "referee":
            lines.append("The candidate took longer than its own process reported, so its times are the referee's.")
    if (errors := verdict.errors) and verdict.status == Status.CORRECT:
        absolute = f"absolute {errors.max_abs:.2g} at most, {errors.mean_abs:.2g} on average"
        lines.append(f"Errors: {absolute}; relative {errors.max_rel:.2g} at most.")
    return "\n".join([*lines, *verdict.notes])


def _times(times: Times) -> str:
    return (
        f"median {times.median_us:,.1f} µs, mean {times.mean_us:,.1f} µs, "
        f"standard deviation {times.std_us:,.1f} µs, over {len(times.samples_us)} calls"
    )
