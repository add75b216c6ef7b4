# Sourced by the scripts beside it. Each keeps what it downloads and builds in a folder of its own,
# $WORK, so that a second run is quick and the checkout's own build is left alone.
set -euo pipefail

CHECKOUT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
WORK=${WORK:-$CHECKOUT/build/platforms/$(basename "$0" .sh)}
# A Python of this machine with pip, Cython and setuptools.
PYTHON=${PYTHON:-python3}
mkdir -p "$WORK/bin"
cd "$WORK"

need() { # command, Debian package
    command -v "$1" >/dev/null || { echo "$1 is missing: apt-get install $2" >&2; exit 2; }
}

# apt-get on package lists of our own, so that it needs no root and changes nothing in the system.
private_apt() {
    mkdir -p apt/lists/partial apt/archives/partial
    touch apt/status
    local suite origin
    suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
    origin="[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian"
    printf '%s\n' {deb,deb-src}" $origin $suite main" >apt/sources.list
    apt-get -qq -o Dir::State="$WORK/apt" -o Dir::State::status="$WORK/apt/status" \
        -o Dir::Cache="$WORK/apt" -o Dir::Etc::SourceList="$WORK/apt/sources.list" \
        -o Dir::Etc::SourceParts=- -o APT::Sandbox::User="$(id -un)" "$@"
}

install_wheels() { # folder, Python version, platform tags
    "$PYTHON" -m pip install -q --upgrade --target "$1" --python-version "$2" --only-binary :all: \
        $(printf -- '--platform %s ' "${@:3}") \
        Cython setuptools psutil rich "${NUMPY:-numpy}" pytest hypothesis
}

# Build a copy of the checkout with the given Python, and go there.
build_copy() {
    mkdir -p source
    (cd "$CHECKOUT" && git ls-files -coz --exclude-standard | tar -c --null --ignore-failed-read -T -) |
        tar -x -C source
    cd source
    # This also translates to C, which is slow under an emulator.
    "$PYTHON" setup.py -q egg_info
    "$1" setup.py -q build_ext -i
    export PYTHONPATH=$PWD
}

# The doctor, then pytest with the script's arguments.
check() {
    "$1" -m fptrap --doctor
    "$1" -m pytest -q "${@:2}"
}
