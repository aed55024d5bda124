"""`kerneljudge build`."""

import textwrap
from typing import Annotated

import typer

from kerneljudge.cli import options


def build(
    candidates: options.CandidatesArgument,
    arch: Annotated[
        str | None, typer.Option(metavar="sm_NN", help="The GPU to build for. [default: this machine's]")
    ] = None,
    timeout: options.TimeoutOption = options.DEFAULT_TIMEOUT_S,
    no_sandbox: options.NoSandboxOption = False,
    json: options.JsonOption = False,
) -> None:
    """Load each candidate and build its extensions. With --arch, this needs no GPU.

    \b
    Example:
      kerneljudge build softmax_kernel.py --arch sm_90
    """
    from kerneljudge.cli.terminal import Results, printable
    from kerneljudge.judge.candidate import Candidate
    from kerneljudge.judge.judge import Judge
    from kerneljudge.judge.settings import Settings

    kernels = [Candidate.from_file(path) for path in candidates]
    statuses = []
    with Judge(sandbox=not no_sandbox, arch=arch) as judge, Results("Building", len(kernels)) as results:
        for built in judge.build_many(kernels, Settings(timeout_s=timeout)):
            statuses.append(built.status)
            facts = ", ".join(filter(None, [built.path, f"{built.wall_s:.1f} s"]))
            text = f"{built.candidate}\n" + textwrap.indent(f"{built.status} ({facts}): {built.message}", "  ")
            results.print(built.model_dump_json() if json else printable(text))
    raise typer.Exit(options.exit_code(statuses))
