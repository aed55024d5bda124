"""`kerneljudge cache`."""

from typing import Annotated

import typer


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every build that is not in use.")] = False,
) -> None:
    """Show where the build cache is and how large it is, or clear it.

    \b
    Example:
      kerneljudge cache --clear
    """
    from kerneljudge.build import cache as builds

    if clear:
        print(f"Freed {builds.clear() / 1e6:,.0f} MB.")
    print(f"{builds.root()} holds {builds.size_bytes() / 1e6:,.0f} MB of at most {builds.limit_bytes() / 1e6:,.0f} MB.")
