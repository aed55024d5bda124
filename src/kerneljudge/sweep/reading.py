"""JSON files as records."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from kerneljudge.agent.faults import faults
from kerneljudge.common.errors import UserError
from kerneljudge.common.files import read_text

R = TypeVar("R", bound=BaseModel)


def read_record(kind: type[R], path: Path, what: str) -> R:
    try:
        return kind.model_validate_json(read_text(path))
    except ValidationError as error:
        if any(fault["loc"] == ("format_version",) for fault in error.errors()):
            raise UserError(f"{path} was written by a newer kerneljudge; upgrade to read it") from None
        raise UserError(f"{path} is damaged or is no {what} ({faults(error)})") from None
