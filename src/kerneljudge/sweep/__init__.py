"""Many runs: their config, scheduling, resuming, scores and regrading."""
