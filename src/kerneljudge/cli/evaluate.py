"""`kerneljudge eval`."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer

from kerneljudge.cli import options


def evaluate(
    problem: options.ProblemArgument,
    candidates: options.CandidatesArgument,
    device: options.DeviceOption = None,
    rules: options.RulesOption = "strict",
    precision: options.PrecisionOption = None,
    timeout: options.TimeoutOption = options.DEFAULT_TIMEOUT_S,
    allow_pytorch_only: options.AllowPytorchOnlyOption = False,
    seed: options.SeedOption = None,
    page: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write one candidate's verdict as a page.")
    ] = None,
    no_sandbox: options.NoSandboxOption = False,
    json: options.JsonOption = False,
) -> None:
    """Say whether each candidate is right, and how fast it is.

    \b
    Example:
      kerneljudge eval softmax.py softmax_kernel.py
    """
    from kerneljudge.cli.terminal import Results, printable
    from kerneljudge.common.errors import UserError
    from kerneljudge.judge.candidate import Candidate
    from kerneljudge.judge.judge import Judge
    from kerneljudge.judge.settings import Settings
    from kerneljudge.judge.summary import summarise
    from kerneljudge.problems.catalog import find_problem

    if page and len(candidates) > 1:
        raise UserError("--page takes one candidate")
    options.require_other_than_inputs(page, problem, *candidates)
    task = find_problem(problem)
    kernels = [Candidate.from_file(path) for path in candidates]
    settings = Settings(
        rules=rules, precision=precision, timeout_s=timeout, allow_pytorch_only=allow_pytorch_only, seed=seed
    )
    statuses = []
    with Judge(device, sandbox=not no_sandbox) as judge, Results("Judging", len(kernels)) as results:
        for verdict in judge.evaluate_many(((task, kernel) for kernel in kernels), settings):
            statuses.append(verdict.status)
            facts = f"{verdict.device.name}, {verdict.rules} rules, seed {verdict.seed}, {verdict.wall_s:.1f} s"
            text = f"{verdict.candidate}\n" + textwrap.indent(f"{summarise(verdict)}\n({facts})", "  ")
            results.print(verdict.model_dump_json() if json else printable(text))
    if page:
        from kerneljudge.report.page import write_verdict_page

        write_verdict_page(verdict, task, kernels[0], page)
    raise typer.Exit(options.exit_code(statuses))
