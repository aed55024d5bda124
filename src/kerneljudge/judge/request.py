"""What the supervisor asks a referee, and what comes back."""

from kerneljudge.common.records import Record
from kerneljudge.judge.failures import Side
from kerneljudge.judge.settings import Settings
from kerneljudge.judge.verdict import Description, Status, Timing, Trace, Trial


class Survey(Record):
    description: Description
    # The GPU memory that one verdict takes when nothing is kept on the host.
    footprint_bytes: int


class Request(Record):
    settings: Settings
    seed: int
    timed: bool = True
    # Keep inputs and outputs on the host between calls.
    lean: bool = False
    dropped_variations: frozenset[str] = frozenset()


class Findings(Record):
    status: Status
    message: str = ""
    trials: tuple[Trial, ...] = ()
    timing: Timing | None = None
    candidate_trace: Trace | None = None
    reference_trace: Trace | None = None
    notes: tuple[str, ...] = ()
    # The runner that stopped answering.
    gone: Side | None = None
    out_of_memory: bool = False
    # The variation that broke the referee's device.
    fatal_variation: str | None = None
