"""A measure that cannot be taken costs that measure alone."""

import contextlib
from collections.abc import Iterator

from pydantic import ValidationError

from kerneljudge.judge.failures import FailureError


class NotMeasuredError(Exception):
    """The message says why, and how to get it."""


@contextlib.contextmanager
def noting(reasons: dict[str, str], *measures: str) -> Iterator[None]:
    try:
        yield
    except (NotMeasuredError, FailureError) as error:
        reasons.update(dict.fromkeys(measures, str(error)))
    except ValidationError:
        reasons.update(dict.fromkeys(measures, "the runner's answer makes no sense"))
