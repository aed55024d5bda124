"""Replay a run's tool calls, and count what a model would have had to write for them.

FOLDER holds turn_NN.py, the whole file that turn NN sent; a turn without a file repeats the code before it. TOOLS
names each turn's tool. The replay makes the very same files, each by edits of one of the last two revisions or
whole, whichever is shorter. The edits are the shortest that a search finds, so a model would write more.

    python benchmarks/replay.py problem.py run/ compile_kernel,run_correctness,submit_kernel
"""

import argparse
import asyncio
import difflib
import json
import re
from collections.abc import Iterator
from itertools import count
from operator import itemgetter
from pathlib import Path

from kerneljudge.agent.loop import run_agent
from kerneljudge.agent.scripted import ScriptedCall, ScriptedModel, ScriptedReply
from kerneljudge.agent.task import Task
from kerneljudge.agent.trajectory import Budget
from kerneljudge.common.files import read_text
from kerneljudge.judge.judge import Judge
from kerneljudge.judge.settings import Settings
from kerneljudge.problems.problem import Problem

Edit = dict[str, str]
WORD = re.compile(r"\w+|\W")
MOST_JOINED = 60


def edits_between(old: str, new: str) -> list[Edit]:
    """Exact replacements of whole words, with neighbouring changes joined wherever that is shorter."""
    before, after = WORD.findall(old), WORD.findall(new)
    opcodes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    changes = [spans for tag, *spans in opcodes if tag != "equal"]

    def joined(first: int, last: int) -> Edit:
        (start, _, new_start, _), (_, end, _, new_end) = changes[first], changes[last]
        # The edits before this one have been applied.
        return unique(after[:new_start], "".join(before[start:end]), "".join(after[new_start:new_end]), before[end:])

    # The shortest edits for the first n changes.
    best: list[tuple[int, list[Edit]]] = [(0, [])]
    for last in range(len(changes)):
        edits = {first: joined(first, last) for first in range(max(last - MOST_JOINED, 0), last + 1)}
        ways = ((best[first][0] + len(json.dumps(edit)) + 2, [*best[first][1], edit]) for first, edit in edits.items())
        best.append(min(ways, key=itemgetter(0)))
    return best[-1][1]


def unique(left: list[str], found: str, put: str, right: list[str]) -> Edit:
    """The edit, with as many words around it as make its old text occur once."""
    text = "".join([*left, found, *right])
    margins = (
        ("".join(left[max(len(left) - on_left, 0) :]), "".join(right[: words - on_left]))
        for words in count()
        for on_left in range(words + 1)
    )
    edits = ({"old": head + found + tail, "new": head + put + tail} for head, tail in margins)
    return next(edit for edit in edits if edit["old"] and text.find(edit["old"]) == text.rfind(edit["old"]))


def characters(calls: list[ScriptedCall]) -> int:
    return sum(len(call.name) + len(json.dumps(call.arguments, ensure_ascii=False)) for call in calls)


def whole(tool: str, code: str) -> list[ScriptedCall]:
    return [ScriptedCall(name=tool, arguments={"kernel_code": code})]


def shortest_calls(tools: list[str], codes: list[str]) -> Iterator[list[ScriptedCall]]:
    revisions: list[str] = []
    for tool, code in zip(tools, codes, strict=True):
        if revisions[-1:] == [code]:
            yield [ScriptedCall(name=tool)]
            continue
        ways = [whole(tool, code)]
        for number, base in list(enumerate(revisions, 1))[-2:]:
            if base and (edits := edits_between(base, code)):
                edit = ScriptedCall(name="edit_kernel", arguments={"revision": number, "edits": edits})
                ways.append([edit, ScriptedCall(name=tool)])
        revisions.append(code)
        yield min(ways, key=characters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problem", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tools", type=lambda names: names.split(","))
    parser.add_argument("--rules", choices=["strict", "kernelbench"], default="strict")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--count-only", action="store_true", help="count characters, and judge nothing")
    parser.add_argument("--save", type=Path, metavar="FILE", help="keep the trajectory")
    arguments = parser.parse_args()

    codes: list[str] = []
    for turn in range(len(arguments.tools)):
        path = arguments.folder / f"turn_{turn:02}.py"
        codes.append(read_text(path) if path.exists() or not codes else codes[-1])
    turns = list(shortest_calls(arguments.tools, codes))
    as_files, as_edits = sum(map(characters, map(whole, arguments.tools, codes))), sum(map(characters, turns))
    print(f"Model output: {as_files:,} characters as whole files, {as_edits:,} by revision and edit", end=" ")
    print(f"({as_edits / as_files:.1%})")
    if arguments.count_only:
        return

    budget = Budget(turns=len(turns), calls=2 * len(turns))
    problem = Problem.from_file(arguments.problem)
    task = Task(problem=problem, settings=Settings(rules=arguments.rules), tools="all", budget=budget)
    model = ScriptedModel("replay", [ScriptedReply(calls=calls) for calls in turns])
    with Judge(arguments.device) as judge:
        trajectory = asyncio.run(run_agent(task, model, judge))
    if arguments.save:
        trajectory.save(arguments.save)
    for turn, code in zip(trajectory.turns, codes, strict=False):
        call = turn.calls[-1]
        if call.result:
            made = [revision.code for revision in trajectory.revisions if revision.turn <= turn.number]
            assert made[-1] == code, "the edits gave another file"
            print(f"{turn.number - 1:3} {call.name:16} {turn.tool_s:6.2f} s  {call.result.text.splitlines()[0][:90]}")
    print(f"Tool time: {trajectory.tool_s:.1f} s on {trajectory.device.name}. The run is {trajectory.status}.")


if __name__ == "__main__":
    main()
