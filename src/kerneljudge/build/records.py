"""What a build is asked, and what it gives."""

from typing import Literal

from kerneljudge.common.records import Record

BuildPath = Literal["fast", "stock", "cached"]


class Diagnostic(Record):
    """One compiler error, placed in the candidate's own file where it can be."""

    line: int | None
    line_text: str | None
    message: str
