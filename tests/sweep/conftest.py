import json

import pytest

RELU = """import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(64, 64)]
"""
RIGHT = "import torch\n\n\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return x.clamp(min=0)\n"


@pytest.fixture(scope="session")
def sources():
    """Plain PyTorch, so that no test waits for a compiler."""
    return {"problem": RELU, "right": RIGHT, "wrong": RIGHT.replace("min=0", "min=0.5")}


@pytest.fixture
def write_popcorn_run(tmp_path, sources):
    """Writes a trajectory in PopcornBench's format, and returns its path."""

    def write(problem_id=1, kernel=sources["right"], variant="popcorn", **changes):
        stats = {"std": 0.01, "num_trials": 100, "hardware": "NVIDIA H100"}
        prompt = f"Optimise this.\n\n## Reference implementation\n\n```python\n{sources['problem'].rstrip()}\n```\n"
        turn = {
            "turn_id": 0,
            "messages_in": [{"role": "system", "content": "Be quick."}, {"role": "user", "content": prompt}],
            "response": [
                {"type": "reasoning", "summary": [{"text": "Clamp it."}]},
                {"type": "message", "content": [{"type": "output_text", "text": "Here it is."}]},
            ],
            "tool_calls": [{"tool_name": "submit_kernel", "args": {"kernel_code": kernel}, "result_text": "PASSED"}],
            "llm_latency_s": 3.0,
            "tools_wall_clock_s": 70.0,
            "submitted_kernel": kernel,
            "llm_usage": {"prompt_tokens": 900, "completion_tokens": 100},
        }
        run = {
            "problem_id": problem_id,
            "level": 1,
            "problem_name": f"{problem_id}_ReLU.py",
            "model_name": "gpt",
            "backend": "cuda",
            "precision": "fp32",
            "max_turns": 10,
            "max_tool_calls": 30,
            "tools_enabled": ["submit_kernel"],
            "started_at": "2026-05-01T10:00:00Z",
            "finished_at": "2026-05-01T10:02:00Z",
            "outcome": "correct",
            "final_result": {
                "compiled": True,
                "correctness": True,
                "metadata": {"hardware": "NVIDIA H100", "correctness_trials": "(5 / 5)"},
                "runtime": 0.63,
                "runtime_stats": stats,
                "ref_runtime": 0.945,
                "ref_runtime_stats": stats,
            },
            "turns": [turn],
        }
        path = tmp_path / "popcorn" / variant / "gpt" / f"level_1_problem_{problem_id}_trajectory.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(run | changes))
        return path

    return write
