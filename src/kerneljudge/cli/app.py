"""The list of commands, and what all of them do on bad input or a signal."""

import signal
import sys

import typer

from kerneljudge.common.errors import UserError

app = typer.Typer(
    help="Says whether a GPU kernel is right, how fast it is and why.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def run() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="kerneljudge")
    except UserError as error:
        print(f"kerneljudge: {error}", file=sys.stderr)
        sys.exit(2)
