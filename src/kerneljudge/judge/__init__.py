"""Trials, comparison, timing and the trace of what ran."""
