#!/bin/bash
# Build and test fptrap with the Python in $PYTHON, which needs the test dependencies. Arguments go
# to pytest. The environment can make this machine stand for another:
#   FPTRAP_BUILD_WITHOUT_TRAPS=1        a platform without traps, where no division can be skipped
#   CPPFLAGS=-DFPTRAP_PUBLIC_API_ONLY   a CPython newer than fptrap knows
# Give each kind of build its own $WORK.
. "$(dirname "$0")/common.sh"

build_copy "$PYTHON"
check "$PYTHON" "$@"
