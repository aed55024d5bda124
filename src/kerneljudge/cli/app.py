"""The list of commands, and what all of them do on bad input or a signal."""

import signal
import sys
import traceback
from io import TextIOWrapper
from typing import cast

import typer

from kerneljudge.cli import (
    build,
    cache,
    demo,
    doctor,
    evaluate,
    mcp,
    problems,
    profile,
    regrade,
    report,
    run,
    scores,
    sweep,
)
from kerneljudge.common.errors import UserError

# The exit status of whatever is neither success nor a verdict against a candidate.
_TROUBLE = 2
_INTERRUPTED = 130

app = typer.Typer(
    help="Says whether a GPU kernel is right, how fast it is and why.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command("eval")(evaluate.evaluate)
app.command()(build.build)
app.command()(profile.profile)
app.command()(run.run)
app.command()(sweep.sweep)
app.command()(scores.scores)
app.command()(regrade.regrade)
app.command()(report.report)
app.command()(mcp.mcp)
app.command()(doctor.doctor)
app.command()(cache.cache)
app.add_typer(problems.problems_app, name="problems")


def start() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Output holds "µs" and a candidate's own text, whatever the locale.
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        app(prog_name="kerneljudge")
    except SystemExit as stop:
        sys.exit(_TROUBLE if stop.code == _INTERRUPTED else stop.code)
    except (UserError, OSError) as error:
        print(f"kerneljudge: {error}", file=sys.stderr)
        sys.exit(_TROUBLE)
    except Exception:
        # A fault of ours. Python's own status, 1, would read as a verdict.
        traceback.print_exc()
        sys.exit(_TROUBLE)
