"""Replay a run's tool calls, and count what a model would have had to write for them.

FOLDER holds turn_NN.py, the whole file that turn NN sent; a turn without a file repeats the code before it. TOOLS
names each turn's tool. The replay sends each change as edits, or as a whole file where that is shorter.

    python benchmarks/replay.py problem.py run/ compile_kernel,run_correctness,submit_kernel
"""

import argparse
import asyncio
import difflib
import json
from pathlib import Path

from kerneljudge.agent.loop import run_agent
from kerneljudge.agent.scripted import ScriptedCall, ScriptedModel, ScriptedReply
from kerneljudge.agent.task import Task
from kerneljudge.agent.trajectory import Budget
from kerneljudge.common.files import read_text
from kerneljudge.judge.judge import Judge
from kerneljudge.judge.settings import Settings
from kerneljudge.problems.problem import Problem


def edits_between(old: str, new: str) -> list[dict[str, str]]:
    """One edit for each run of changed lines, with as many whole lines around it as make it unique."""
    lines, wanted = old.splitlines(keepends=True), new.splitlines(keepends=True)
    edits = []
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, lines, wanted, False).get_opcodes():
        if tag == "equal":
            continue
        # The edits before this one have been applied.
        before, after, text = wanted[:new_start], lines[end:], "".join(wanted[:new_start] + lines[start:])
        found, put = "".join(lines[start:end]), "".join(wanted[new_start:new_end])
        while not found or text.find(found) != text.rfind(found):
            if before:
                line = before.pop()
                found, put = line + found, line + put
            else:
                line = after.pop(0)
                found, put = found + line, put + line
        edits.append({"old": found, "new": put})
    return edits


def characters(calls: list[ScriptedCall]) -> int:
    return sum(len(call.name) + len(json.dumps(call.arguments, ensure_ascii=False)) for call in calls)


def whole(tool: str, code: str) -> list[ScriptedCall]:
    return [ScriptedCall(name=tool, arguments={"kernel_code": code})]


def shortest(tool: str, code: str, previous: str | None) -> list[ScriptedCall]:
    if code == previous:
        return [ScriptedCall(name=tool)]
    if not previous:
        return whole(tool, code)
    edit = ScriptedCall(name="edit_kernel", arguments={"edits": edits_between(previous, code)})
    return min([edit, ScriptedCall(name=tool)], whole(tool, code), key=characters)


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
    turns = list(map(shortest, arguments.tools, codes, [None, *codes]))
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
            assert trajectory.revisions[call.result.revision - 1].code == code, "the edits gave another file"
            print(f"{turn.number - 1:3} {call.name:16} {turn.tool_s:6.2f} s  {call.result.text.splitlines()[0][:90]}")
    print(f"Tool time: {trajectory.tool_s:.1f} s on {trajectory.device.name}. The run is {trajectory.status}.")


if __name__ == "__main__":
    main()
