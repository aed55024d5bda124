"""A measure that cannot be taken costs that measure alone."""

import contextlib
from collections.abc import Iterator

from pydantic import ValidationError

from kerneljudge.judge.failures import FailureError
from kerneljudge.workers.forkserver import ServerStoppedError


class NotMeasuredError(Exception):
    """The message says why, and how to get it."""


@contextlib.contextmanager
def measuring() -> Iterator[None]:
    """Raises NotMeasuredError for whatever a candidate, a tool or a lost worker can do to a measurement."""
    try:
        yield
    except FailureError as failure:
        raise NotMeasuredError(f"{failure.status}: {failure.message}") from None
    except ServerStoppedError as error:
        raise NotMeasuredError(str(error)) from None
    except ValidationError:
        raise NotMeasuredError("the runner's answer makes no sense") from None


@contextlib.contextmanager
def noting(reasons: dict[str, str], measure: str) -> Iterator[None]:
    try:
        with measuring():
            yield
    except NotMeasuredError as error:
        reasons[measure] = str(error)
