"""A verdict as a number, for reinforcement learning."""

from kerneljudge.judge.verdict import Status, Verdict

CORRECT_REWARD = 0.5


def reward(verdict: Verdict) -> float | None:
    """0 for a bad kernel, 0.5 to 1 for a right one, and None where the problem or the judge failed.

    A right kernel gets `0.5 + 0.5 * s / (1 + s)`, so 0.75 at the reference's speed. `s` is the lower end
    of the speed-up's interval, so that noise earns nothing. Leave a None sample out of the update.
    """
    if verdict.status.blames_candidate:
        return 0.0
    if verdict.status != Status.CORRECT:
        return None
    speedup = verdict.timing.speedup_ci95[0] if verdict.timing else 0.0
    return CORRECT_REWARD + (1 - CORRECT_REWARD) * speedup / (1 + speedup)
