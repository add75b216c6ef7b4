"""The rule, on both backends: each case names the right lines, and runs as it does unwatched."""

import cases
import pytest


@pytest.mark.parametrize("name", cases.names("rule.py"))
def test_python_and_numpy(name, backend):
    cases.check("rule.py", name, backend=backend)


@pytest.mark.parametrize("name", cases.names("libraries.py"))
def test_scientific_libraries(name, backend):
    cases.require("scipy", "pandas", "sklearn", "numba")
    cases.check("libraries.py", name, backend=backend)


@pytest.mark.parametrize("name", cases.names("thorough.py"))
def test_thorough_mode(name, backend):
    cases.require("scipy", "pandas")
    cases.check("thorough.py", name, backend=backend, thorough=True)
