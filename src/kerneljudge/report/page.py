"""The page of one run, and the same page without turns for one verdict."""

import re
import shlex
from pathlib import Path

from kerneljudge.agent.trajectory import Trajectory
from kerneljudge.judge.candidate import Candidate
from kerneljudge.judge.settings import DEFAULT_TIMEOUT_S
from kerneljudge.judge.verdict import Verdict
from kerneljudge.problems.problem import Problem
from kerneljudge.report.render import write_page

# Not the run folder's kernel.py, which holds the best revision, and that may be another.
FINAL_FILE = "final_kernel.py"


def write_run_page(trajectory: Trajectory, path: Path) -> None:
    final = trajectory.final
    kernel = Candidate(name=FINAL_FILE, source=final.code, files=final.files) if final else None
    _write(path, trajectory.verdict, trajectory.problem, kernel, trajectory)


def write_verdict_page(verdict: Verdict, problem: Problem, candidate: Candidate, path: Path) -> None:
    _write(path, verdict, problem, candidate, None)


def _write(
    path: Path, verdict: Verdict | None, problem: Problem, kernel: Candidate | None, run: Trajectory | None
) -> None:
    kernel_file = _file_name(kernel.name if kernel else FINAL_FILE)
    problem_file = _file_name(problem.name)
    if problem_file == kernel_file:
        problem_file = f"problem_{problem_file}"
    timeout_s = run.settings.timeout_s if run else DEFAULT_TIMEOUT_S
    write_page(
        "run.html",
        path,
        run=run,
        verdict=verdict,
        problem=problem,
        problem_file=problem_file,
        kernel=kernel,
        kernel_file=kernel_file,
        command=verdict and _command(verdict, problem_file, kernel_file, timeout_s),
    )


def _file_name(name: str) -> str:
    """What the page saves a source as: no folder, and nothing that a shell or an option parser would act on."""
    return re.sub(r"^[-.]|[^\w.-]", "_", Path(name).name.removesuffix(".py")) + ".py"


def _command(verdict: Verdict, problem_file: str, kernel_file: str, timeout_s: float) -> str:
    words = ["kerneljudge", "eval", problem_file, kernel_file]
    words += ["--device", verdict.device.kind, "--rules", verdict.rules, "--seed", str(verdict.seed)]
    if verdict.precision:
        words += ["--precision", verdict.precision]
    if timeout_s != DEFAULT_TIMEOUT_S:
        words += ["--timeout", f"{timeout_s:g}"]
    if verdict.allow_pytorch_only:
        words.append("--allow-pytorch-only")
    return shlex.join(words)
