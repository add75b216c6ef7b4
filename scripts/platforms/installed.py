"""Check that an installed fptrap does its main job, run from outside any checkout."""

import json
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

PROGRAM = """\
import subprocess, sys
import numpy as np
ratio = np.zeros(3) / np.zeros(3)
subprocess.run([sys.executable, "child.py"], check=True)
"""
CHILD = "huge = float('1e308') * 10.0\n"


def main():
    command = Path(sysconfig.get_path("scripts"), "fptrap")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(PROGRAM)
        Path(folder, "child.py").write_text(CHILD)
        subprocess.run([command, "--doctor"], cwd=folder, check=True)
        options = ["--json", "report.json", "--html", "report.html"]
        done = subprocess.run([command, *options, "program.py"], cwd=folder)
        faults = json.loads(Path(folder, "report.json").read_text())["faults"]
        page = Path(folder, "report.html").read_text(encoding="utf-8")
    found = [(f["kind"], Path(f["location"]["file"]).name, f["location"]["line"]) for f in faults]
    assert found == [("invalid", "program.py", 3), ("overflow", "child.py", 1)], found
    assert done.returncode == 1
    assert "program.py" in page
    files = [str(file) for file in metadata.files("fptrap")]
    assert "fptrap/py.typed" in files
    assert not [file for file in files if file.endswith((".c", ".h", ".pyx", ".pxd"))]
    print(f"fptrap works as installed in {sys.prefix}")


if __name__ == "__main__":
    main()
