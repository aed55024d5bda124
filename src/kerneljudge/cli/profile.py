"""`kerneljudge profile`."""

from pathlib import Path
from typing import Annotated

import typer

from kerneljudge.cli import options


def profile(
    problem: options.ProblemArgument,
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE", help="A Python file that defines ModelNew.")],
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    timeout: options.TimeoutOption = options.DEFAULT_TIMEOUT_S,
    torch_compile: Annotated[
        bool, typer.Option("--torch-compile", help="Also time the reference under torch.compile, in two modes.")
    ] = False,
    page: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also judge the candidate, and write both results as a page.")
    ] = None,
    rules: options.RulesOption = "strict",
    allow_pytorch_only: options.AllowPytorchOnlyOption = False,
    no_sandbox: options.NoSandboxOption = False,
    json: options.JsonOption = False,
) -> None:
    """Say where a candidate's time goes, and what to do next. Whether it is right is for `eval` to say.

    \b
    Example:
      kerneljudge profile softmax.py softmax_kernel.py
    """
    from kerneljudge.cli.terminal import Results, printable
    from kerneljudge.judge.candidate import Candidate
    from kerneljudge.judge.failures import FailureError
    from kerneljudge.judge.judge import Judge
    from kerneljudge.judge.settings import Settings
    from kerneljudge.problems.catalog import find_problem
    from kerneljudge.profile import profiler
    from kerneljudge.profile.records import Unprofiled
    from kerneljudge.profile.summary import describe

    options.require_other_than_inputs(page, problem, candidate)
    task, kernel = find_problem(problem), Candidate.from_file(candidate)
    settings = Settings(rules=rules, precision=precision, timeout_s=timeout, allow_pytorch_only=allow_pytorch_only)
    with Judge(device, sandbox=not no_sandbox) as judge, Results("Profiling", 1) as results:
        verdict = judge.evaluate(task, kernel, settings) if page else None
        try:
            found = profiler.profile(judge, task, kernel, settings, verdict=verdict, torch_compile=torch_compile)
        except FailureError as failure:
            failed = Unprofiled(candidate=kernel.name, status=failure.status, message=failure.message)
            results.print(failed.model_dump_json() if json else printable(f"{failure.status}: {failure.message}"))
            raise typer.Exit(options.exit_code([failure.status])) from None
        results.print(found.model_dump_json() if json else printable(describe(found)))
    if page and verdict:
        from kerneljudge.report.page import write_verdict_page

        write_verdict_page(verdict, task, kernel, page, found)
        raise typer.Exit(options.exit_code([verdict.status]))
