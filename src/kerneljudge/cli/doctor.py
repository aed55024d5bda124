"""`kerneljudge doctor`."""

from typing import Annotated

import typer

from kerneljudge.cli import options


def doctor(
    prepare: Annotated[bool, typer.Option("--prepare", help="Also do the one-time set-up of builds now.")] = False,
    no_sandbox: options.NoSandboxOption = False,
    json: options.JsonOption = False,
) -> None:
    """Check the GPU, the compilers, the sandbox and the cache, and say how to mend what fails.

    \b
    Example:
      kerneljudge doctor --prepare
    """
    from kerneljudge.cli.terminal import Results
    from kerneljudge.doctor import examine

    has_failed = False
    with Results("Checking", 1) as results:
        for finding in examine(sandbox=not no_sandbox, prepare=prepare):
            has_failed |= finding.status == "failed"
            results.print(finding.model_dump_json() if json else f"{finding.status:8}{finding.name}: {finding.message}")
    raise typer.Exit(2 if has_failed else 0)
