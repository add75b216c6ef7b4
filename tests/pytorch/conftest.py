import functools
import textwrap
import types

import pytest

import fptrap

SENSORS = {"trap": {"backend": "trap"}, "flags": {"backend": "flags"}, "marks": {"marks": True}}


@pytest.fixture(params=[pytest.param("trap", marks=pytest.mark.needs_traps), "flags", "marks"])
def sensor(request):
    return request.param


@pytest.fixture
def watching(sensor):
    """`fptrap.enabled`, recording, for each of the three ways in which tensors are watched."""
    return functools.partial(fptrap.enabled, on_fault="record", **SENSORS[sensor])


@pytest.fixture
def on_host(backend):
    return functools.partial(fptrap.enabled, on_fault="record", backend=backend)


@pytest.fixture
def library(tmp_path):
    """Runs source text as an installed module, and returns its names."""

    def load(source):
        file = tmp_path / "site-packages" / "trainer.py"
        file.parent.mkdir()
        file.write_text(textwrap.dedent(source))
        module = types.ModuleType("trainer")
        exec(compile(file.read_text(), str(file), "exec"), vars(module))
        return module

    return load
