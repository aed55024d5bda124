import json
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from kerneljudge.common.errors import UserError
from kerneljudge.problems.catalog import find_problem, find_problems

SOURCE = "class Model:\n    pass\n\n\nget_inputs = get_init_inputs = list\n"


def write(root, *names, text=SOURCE):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    return root


def names(*given, **where):
    return [problem.name for problem in find_problems(given, **where)]


@pytest.fixture
def checkout(tmp_path):
    files = ["level1/1_Add.py", "level1/2_Mul.py", "level1/10_ReLU.py", "level2/1_Chain.py", "changelog/1_Old.py"]
    write(tmp_path / "my bénch" / "KernelBench", *files)
    return write(tmp_path / "my bénch", "src/prompts/example.py")


@pytest.fixture
def popcorn(tmp_path):
    files = ["original/1_Add.py", "popcorn/1_Scan.py", "popcorn2/1_Scan.py", "popcorn/_translation_sources/1_No.py"]
    write(tmp_path / "KernelBench" / "level1", *files)
    return write(tmp_path, "KernelBench/stress_refs/xl/level1/popcorn/1_Scan.py")


def test_a_checkout_gives_its_levels_in_order_of_id(checkout):
    found = [(problem.level, problem.number, problem.name) for problem in find_problems([checkout])]
    assert found == [(1, 1, "1_Add"), (1, 2, "2_Mul"), (1, 10, "10_ReLU"), (2, 1, "1_Chain")]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("level2", ["1_Chain"]),
        ("level_2", ["1_Chain"]),
        ("level1/10", ["10_ReLU"]),
        ("level1/2-10", ["2_Mul", "10_ReLU"]),
        ("1", ["1_Add", "1_Chain"]),
        ("10_ReLU", ["10_ReLU"]),
        ("relu", ["10_ReLU"]),
    ],
)
def test_selectors(checkout, selector, expected):
    assert names(f"{checkout}:{selector}") == names(selector, suite=checkout) == expected


def test_a_problem_named_twice_comes_once(checkout):
    assert names("KernelBench/level1/2_Mul.py", ".:level1", base=checkout) == ["2_Mul", "1_Add", "10_ReLU"]


def test_namesakes_get_their_folders_and_those_names_find_them_again(popcorn):
    assert names(popcorn) == ["1_Add", "popcorn/1_Scan", "popcorn2/1_Scan"]
    assert names(f"{popcorn}:popcorn2/1_Scan") == names(f"{popcorn}:level1/popcorn2/1") == ["1_Scan"]
    assert {(problem.level, problem.number) for problem in find_problems([popcorn])} == {(1, 1)}


def test_a_folder_gives_only_its_problems(tmp_path):
    write(tmp_path, "deeper/other.py", ".hidden/a.py", "venv/pyvenv.cfg", "venv/lib/a.py")
    write(tmp_path, "kernel.py", text="class ModelNew(Model):\n    pass\n\n\nget_inputs = list\n")
    write(tmp_path, "mine.py", text=SOURCE + "class ModelNew(Model):\n    pass\n")
    write(tmp_path, "script.py", text="print(1)\n")
    assert [(problem.name, problem.level) for problem in find_problems([tmp_path])] == [("mine", None), ("other", None)]


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    (tmp_path / "a.py").write_bytes(SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert find_problem(tmp_path).source == SOURCE


def test_the_hugging_face_data_set(tmp_path):
    (tmp_path / "data").mkdir()
    for level in (1, 2):
        rows = [{"code": SOURCE, "level": level, "name": f"{n}_Op{level}", "problem_id": n} for n in (10, 2)]
        parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"data/level_{level}-00000-of-00001.parquet")
    assert names(tmp_path) == ["2_Op1", "10_Op1", "2_Op2", "10_Op2"]
    problem = find_problem("data/level_2-00000-of-00001.parquet:10", base=tmp_path)
    assert (problem.name, problem.level, problem.source) == ("10_Op2", 2, SOURCE)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.py", "cannot read missing.py"),
        ("missing:level1", "cannot read missing"),
        ("rms_nrom", "did you mean 1_rms_norm"),
        ("level9", "no level or problem of the shipped suite"),
        ("level1", r"names \d+ problems"),
        ("empty", "holds no problems"),
        ("broken.parquet", "columns code, level, name"),
        ("other.parquet", "columns code, level, name"),
        ("", "no file or folder"),
        ("a\0" * 300, "no file or folder"),
    ],
    ids=lambda text: repr(text[:16]),
)
def test_bad_names_say_why(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    write(tmp_path, "broken.parquet")
    parquet.write_table(pyarrow.table({"text": ["a"]}), tmp_path / "other.parquet")
    with pytest.raises(UserError, match=message):
        find_problem(name, base=tmp_path)


def test_the_list_command_runs_no_problem_and_imports_no_torch(checkout):
    write(checkout, "KernelBench/level2/1_Chain.py", text=SOURCE + "raise SystemExit(9)\n")
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "kerneljudge",
        "problems",
        "list",
        f"{checkout}:level2",
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == {"name": "1_Chain", "level": 2, "id": 1}
    assert " torch\n" not in done.stderr


def test_a_file_is_preferred_to_a_shipped_name(tmp_path):
    write(tmp_path, "level1/mine.py")
    assert names("level1", base=tmp_path) == ["mine"]
    assert names(Path("rms_norm"), base=tmp_path) == ["1_rms_norm"]
