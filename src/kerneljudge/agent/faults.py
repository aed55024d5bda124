"""Pydantic's complaints, in a line."""

from pydantic import ValidationError

LISTED = 3


def faults(error: ValidationError) -> str:
    """The first few, each with its place."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]])) for fault in error.errors()[:LISTED]
    )
