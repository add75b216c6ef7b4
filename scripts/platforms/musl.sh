#!/bin/bash
# Build CPython against musl from Debian's sources, then build and test fptrap with it.
# Arguments go to pytest.
. "$(dirname "$0")/common.sh"
need musl-gcc musl-tools
shopt -s extglob

# musl-gcc gives glibc's multiarch name, and CPython's build would take its headers from there.
cat >bin/cc <<'END'
#!/bin/sh
case $1 in *-print-multiarch) echo x86_64-linux-musl ;; *) exec musl-gcc "$@" ;; esac
END
chmod +x bin/cc
export PATH=$WORK/bin:$PATH
PREFIX=$WORK/prefix

build() { # source package, configure options
    if [ ! -e "$1/configured" ]; then
        private_apt source --download-only "$1"
        mkdir -p "$1"
        tar -xf "$1"_*.orig.tar.[bgx]z?(2) -C "$1" --strip-components 1
        (cd "$1" && ./configure --prefix "$PREFIX" "${@:2}" && touch configured) >"$1.log"
    fi
    (cd "$1" && make && make install) >>"$1.log" 2>&1
}

if [ ! -e ready ]; then
    # musl-gcc sees no system headers, but libffi and CPython need the kernel's.
    mkdir -p "$PREFIX/include"
    ln -sfn /usr/include/{linux,asm-generic,x86_64-linux-gnu/asm} "$PREFIX/include"
    private_apt update
    (
        export CC=$WORK/bin/cc CFLAGS="-O1 -fPIC" CPPFLAGS=-I$PREFIX/include LDFLAGS=-L$PREFIX/lib
        export PKG_CONFIG_LIBDIR=$PREFIX/lib/pkgconfig
        build zlib --static
        build libffi --disable-shared --disable-docs --disable-multi-os-directory
        build python3.11 --without-ensurepip --disable-test-modules OPT=-DNDEBUG
    )
    # NumPy's newer wheels crash on import under Debian 12's musl, with or without fptrap.
    NUMPY="numpy==2.1.3" install_wheels "$PREFIX/lib/python3.11/site-packages" 3.11 \
        musllinux_1_{1,2}_x86_64
    touch ready
fi

build_copy "$PREFIX/bin/python3"
check "$PREFIX/bin/python3" "$@"
