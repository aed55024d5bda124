"""Sandboxed processes, their messages and the leases on devices."""
