"""The demonstration: a problem, a kernel for each device, and a script. Only workers run the first two."""
