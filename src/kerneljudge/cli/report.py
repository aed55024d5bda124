"""`kerneljudge report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder with one run or many.")]) -> None:
    """Write DIR/index.html: a run's page, or a sweep's leaderboard with a page for each problem and run.

    Example: kerneljudge report runs/first
    """
    import os

    from kerneljudge.report.site import write_report

    print(write_report(folder, processes=len(os.sched_getaffinity(0))))
