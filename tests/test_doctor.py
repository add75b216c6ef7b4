import re

import pytest
from support import run_python


def answers(done):
    rows = re.findall(r"(?m)^  (\S.*?) +(yes|no) +(.*)$", done.stdout)
    return {name: (word == "yes", detail) for name, word, detail in rows}


@pytest.fixture(scope="module")
def doctor(tmp_path_factory):
    """Run under settings that would hide every fault, if the doctor obeyed them."""
    folder = tmp_path_factory.mktemp("doctor")
    (folder / "pyproject.toml").write_text('[tool.fptrap]\nignore = ["overflow", "intdiv"]\n')
    done = run_python("-m", "fptrap", "--doctor", cwd=folder, env={"FPTRAP_TRAP": "invalid"})
    assert (done.returncode, done.stderr) == (0, "")
    assert [path.name for path in folder.iterdir()] == ["pyproject.toml"]
    return answers(done)


def test_doctor_finds_faults_whatever_the_settings(doctor):
    for name in ("finding faults", "status flags", "other threads"):
        assert doctor[name][0], doctor


@pytest.mark.needs_traps
def test_doctor_proves_traps_and_integer_division(doctor):
    assert re.fullmatch("an overflow trapped in v?mulsd", doctor["hardware traps"][1])
    assert doctor["integer division"][0]


def test_doctor_agrees_with_the_trap_backend(doctor):
    done = run_python("-m", "fptrap", "--backend", "trap", "-c", "pass")
    works, reason = doctor["hardware traps"]
    assert works == (done.returncode == 0)
    assert works or reason in done.stderr
