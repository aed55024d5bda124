"""Why a candidate takes the time that it does, and what the device could do.

Each entry point is a function that takes a Judge first, so it can be called through `judge.apply`.
"""
