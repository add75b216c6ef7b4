"""Builds the extension modules; everything else is in pyproject.toml."""

import copy
import os
import platform
import sys
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = Path("fptrap")
NATIVE = PACKAGE / "_native"
FRAMES = PACKAGE / "cpython/frames.c"
ROOM = PACKAGE / "cpython/room.c"
EVERYWHERE = ("announce", "fatal", "held", "last_words", "stderr")
WITHOUT_GLIBC = ("confine", "decode", "division", "outlets", "syscalls")
WINDOWS = sysconfig.get_platform().startswith(("win", "mingw"))  # the target, in a cross build
LINUX_X86_64 = (
    sys.platform == "linux"
    and platform.machine() == "x86_64"
    and sys.maxsize > 2**32
    and not os.environ.get("FPTRAP_BUILD_WITHOUT_TRAPS")
)


def sensor_sources() -> list[Path]:
    sources = [NATIVE / f"{name}.c" for name in EVERYWHERE]
    sources.append(NATIVE / ("windows/division.c" if WINDOWS else "division_signal.c"))
    if LINUX_X86_64 and platform.libc_ver()[0] == "glibc":
        return sources + sorted(NATIVE.glob("linux_x86_64/*.c"))
    if LINUX_X86_64:
        sources += [NATIVE / f"linux_x86_64/{name}.c" for name in WITHOUT_GLIBC]
    return [*sources, NATIVE / "no_traps.c"]


C_SOURCES = {
    "fptrap._fenv": [*sensor_sources(), FRAMES, PACKAGE / "cpython/jit.c"],
    "fptrap.system.signals": [NATIVE / "deferral.c"],
    "fptrap.adapters.torch._hot": [FRAMES],
    "fptrap.adapters.torch._lines": [FRAMES],
    "fptrap.sensors.atomic": [ROOM, FRAMES],
    "fptrap.cpython.bytecode": [FRAMES],
    "fptrap.cpython.hooks": [FRAMES],
    "fptrap.sensors.checks": [FRAMES],
    "fptrap.sensors.owners": [FRAMES],
    "fptrap.sensors.router": [ROOM, FRAMES],
    "fptrap.sensors.steps": [FRAMES],
    "fptrap.sensors.waking": [FRAMES],
}


def extension(source: Path) -> Extension:
    name = ".".join(source.with_suffix("").parts)
    # The scans need the vectoriser; elsewhere -O3 only makes the build slow.
    level = "-O3" if source.stem in ("arrays", "_bypass", "_casts", "_hot") else "-O2"
    return Extension(
        name,
        [path.as_posix() for path in (source, *C_SOURCES.get(name, ()))],
        include_dirs=["."],
        depends=[path.as_posix() for path in PACKAGE.rglob("*.h")] if name in C_SOURCES else [],
        define_macros=[("FP_CAN_SKIP_DIVISION", str(int(LINUX_X86_64)))],
        libraries=[] if WINDOWS else ["m"],
        # Some Pythons ask for LTO, which loses the symbols that only assembly refers to.
        extra_compile_args=[] if WINDOWS else [level, "-g0", "-fvisibility=hidden", "-fno-lto"],
    )


class BuildApart(build_ext):
    """Extensions share C sources, so to be built side by side each needs its own object files."""

    def build_extension(self, extension: Extension) -> None:
        apart = copy.copy(self)
        apart.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(apart, extension)


setup(
    cmdclass={"build_ext": BuildApart},
    options={"build_ext": {"parallel": os.cpu_count()}},
    ext_modules=cythonize(
        [extension(source) for source in sorted(PACKAGE.rglob("*.pyx"))],
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "auto_pickle": False,
            # Otherwise importing fptrap would turn the GIL on, with a warning.
            "freethreading_compatible": True,
        },
    ),
)
