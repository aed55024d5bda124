"""`kerneljudge problems`."""

from typing import Annotated

import typer

from kerneljudge.cli import options

problems_app = typer.Typer(help="List, show and audit problems.", no_args_is_help=True, rich_markup_mode=None)

_NAMES_HELP = "Files, folders, checkouts, or selectors such as level1, level1/3, rms_norm and PATH:level2/10-20."


@problems_app.command("list")
def list_problems(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[PROBLEM]...", help=f"{_NAMES_HELP} [default: the shipped suite]")
    ] = None,
    json: options.JsonOption = False,
) -> None:
    """List problems with their levels. It runs none of their code.

    \b
    Example:
      kerneljudge problems list level3
    """
    from json import dumps

    from kerneljudge.cli.terminal import printable
    from kerneljudge.problems.catalog import find_problems

    for problem in find_problems(names or ["all"]):
        if json:
            print(dumps({"name": problem.name, "level": problem.level, "id": problem.number}))
        else:
            level = "" if problem.level is None else f"level{problem.level}"
            print(printable(f"{level:<8}{problem.name}"))


@problems_app.command()
def show(problem: options.ProblemArgument) -> None:
    """Print a problem's source.

    \b
    Example:
      kerneljudge problems show rms_norm > my_problem.py
    """
    from kerneljudge.cli.terminal import printable
    from kerneljudge.problems.catalog import find_problem

    print(printable(find_problem(problem).source), end="")


@problems_app.command()
def audit(
    names: Annotated[list[str], typer.Argument(metavar="PROBLEM...", help=_NAMES_HELP)],
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    timeout: Annotated[
        float, typer.Option(min=0.001, max=86_400, metavar="S", help="Seconds for one problem's experiments.")
    ] = options.DEFAULT_TIMEOUT_S,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the inputs and weights.")] = 0,
    no_sandbox: options.NoSandboxOption = False,
    json: options.JsonOption = False,
) -> None:
    """Find problems that can't give a meaningful verdict. Exits with 2 if any has a flaw.

    \b
    Example:
      kerneljudge problems audit KernelBench:level2 --json > flaws.jsonl
    """
    from textwrap import indent

    from kerneljudge.cli.terminal import Results, printable
    from kerneljudge.judge.judge import Judge
    from kerneljudge.judge.settings import Settings
    from kerneljudge.problems.catalog import find_problems

    problems, statuses = find_problems(names), []
    settings = Settings(precision=precision, timeout_s=timeout, seed=seed)
    with Judge(device, sandbox=not no_sandbox) as judge, Results("Auditing", len(problems)) as results:
        for problem in problems:
            found = judge.audit(problem, settings)
            statuses.append("problem_error" if found.flaws else "ok")
            lines = [f"{flaw.kind}: {flaw.message}" for flaw in found.flaws] + [f"note: {note}" for note in found.notes]
            text = "\n".join(
                [f"{found.name}: {'flawed' if found.flaws else 'clean'}", *(indent(line, "  ") for line in lines)]
            )
            results.print(found.model_dump_json() if json else printable(text))
    raise typer.Exit(options.exit_code(statuses))
