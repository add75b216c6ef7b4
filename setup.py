"""Builds the extension modules; everything else is in pyproject.toml."""

import os
import platform
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

PACKAGE = Path("fptrap")
HAS_TRAPS = (
    sys.platform == "linux"
    and platform.machine() == "x86_64"
    and platform.libc_ver()[0] == "glibc"
    and sys.maxsize > 2**32
    and not os.environ.get("FPTRAP_BUILD_WITHOUT_TRAPS")
)
FRAMES = PACKAGE / "cpython/frames.c"
TRAPS = sorted(PACKAGE.glob("_native/linux_x86_64/*.c" if HAS_TRAPS else "_native/no_traps.c"))
C_SOURCES = {
    "fptrap._fenv": [*TRAPS, FRAMES],
    "fptrap.cpython.bytecode": [FRAMES],
    "fptrap.cpython.hooks": [PACKAGE / "cpython/tracing.c"],
    "fptrap.sensors.steps": [FRAMES],
}


def extension(source: Path) -> Extension:
    name = ".".join(source.with_suffix("").parts)
    windows = sys.platform == "win32"
    return Extension(
        name,
        [path.as_posix() for path in (source, *C_SOURCES.get(name, ()))],
        include_dirs=["."],
        depends=[path.as_posix() for path in PACKAGE.rglob("*.h")] if name in C_SOURCES else [],
        libraries=[] if windows else ["m"],
        extra_compile_args=[] if windows else [
            # The scans need the vectoriser; elsewhere -O3 only makes the build slow.
            "-O3" if source.stem == "_arrays" else "-O2",
            "-g0",
            "-fvisibility=hidden",
        ],
    )


setup(
    ext_modules=cythonize(
        [extension(source) for source in sorted(PACKAGE.rglob("*.pyx"))],
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "auto_pickle": False},
    )
)
