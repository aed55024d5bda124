"""A folder of stored runs as a static site."""

from pathlib import Path

from kerneljudge.agent.folder import PAGE_FILE
from kerneljudge.agent.trajectory import TRAJECTORY_FILE, Trajectory
from kerneljudge.report.page import write_run_page


def write_report(folder: Path) -> Path:
    write_run_page(Trajectory.load(folder / TRAJECTORY_FILE), folder / PAGE_FILE)
    return folder / PAGE_FILE
