"""Code in a model's Markdown."""

import re
import textwrap

_BLOCK = re.compile(r"(?<!`)(?P<fence>`{3,})[^`\n]*\n(?P<code>.*?)^[ \t]*(?P=fence)`*[ \t]*$", re.DOTALL | re.MULTILINE)


def kernel_in(text: str) -> str | None:
    """The last fenced block that defines ModelNew; those after it only show how to use it."""
    blocks = [textwrap.dedent(match["code"]) for match in _BLOCK.finditer(text.replace("\r\n", "\n"))]
    return next((code for code in reversed(blocks) if re.search(r"class\s+ModelNew\b|\bModelNew\s*=", code)), None)


def fenced(code: str, language: str = "python") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"
