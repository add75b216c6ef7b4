# Sourced by the other scripts: makes .venv, and builds fptrap in place with the given extras.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-.venv}

set_up() {
    [ -x "$VENV/bin/python" ] || "${PYTHON:-python3}" -m venv "$VENV"
    PATH="$(cd "$VENV/bin" && pwd):$PATH"
    python -m pip install --quiet --editable "$@"
}
