import json
import os
import subprocess
import sys


def test_doctor_names_each_fault_and_its_fix():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "CXX": "no-such-compiler"}
    command = [sys.executable, "-m", "kerneljudge", "doctor", "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    findings = {finding["name"]: finding for finding in map(json.loads, done.stdout.splitlines())}
    assert done.returncode == 2
    assert findings["GPU"]["status"] == "limited"
    assert findings["C++ compiler"]["status"] == "failed"
    assert "Install g++" in findings["C++ compiler"]["message"]
    assert [findings[name]["status"] for name in ("sandbox", "cache", "verdict")] == ["ok"] * 3
