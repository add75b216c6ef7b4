"""Short, readable names for the symbols of C, C++ and Fortran functions."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable
from functools import cache

_OPERATOR = r"\boperator(?:\(\)|\[\]|<=>|<<=?|>>=?|->\*?|[<>]=?| (?=[a-z]))"
_TOKEN = re.compile(rf"{_OPERATOR}|->|[<>()\[\]{{}} ]|(?:(?!\boperator\b)[^<>()\[\]{{}} ])+|\w+")
_FORTRAN_MODULE = re.compile(r"__(\w+?)_MOD_(\w+)")
_NAME_START = re.compile(r"_ZZ*N?[rVK]*[RO]?(St)?")
_COMPONENT = re.compile(r"L?([1-9]\d{0,3})")


def readable(symbol: str) -> str:
    """The function's qualified name, without its return type, templates and arguments."""
    # After a dot comes the name of a compiler's copy (.isra.0, .cold), after an @ a version.
    name = re.split(r"(?<=.)[.@]", symbol, maxsplit=1)[0]
    if name.startswith("_Z"):
        demangled = _demangle(name)
        return collapse(demangled) if demangled else _leading_names(name) or name
    if fortran := _FORTRAN_MODULE.fullmatch(name):
        return "::".join(fortran.groups())
    return name


def collapse(signature: str) -> str:
    """Reduce a demangled C++ signature to its qualified name."""
    signature = signature.replace("(anonymous namespace)::", "")
    words, depth = [""], 0
    for token in _TOKEN.findall(signature):
        if token in "<([{":
            depth += 1
        elif token in ">)]}":
            depth = max(depth - 1, 0)
        elif depth == 1 and token == "lambda" and words[-1].endswith("::"):
            words[-1] += "lambda"
        elif depth == 0 and token == " ":
            words.append("")
        elif depth == 0:
            words[-1] += token
    name = re.sub(r" (?:const|volatile|&&?)(?=::| |$)", "", " ".join(words).strip())
    name = re.sub(r"^.*(?<!operator) +(?!:)", "", name).replace(" ::", "::")
    return re.sub(r"(::lambda(::operator\(\))?)+", "::lambda", name) or signature


def _leading_names(symbol: str) -> str:
    """The names before the first template argument, for when the demangler cannot be used."""
    start = _NAME_START.match(symbol)
    assert start is not None
    names, at = ["std"] if start[1] else [], start.end()
    while length := _COMPONENT.match(symbol, at):
        at = length.end() + int(length[1])
        names.append(symbol[length.end() : at])
        if "N" not in start[0]:
            break
    return "::".join(name for name in names if not name.startswith("_GLOBAL__N"))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@cache
def _cxa_demangle() -> Callable[..., ctypes.c_char_p]:
    # Only if the program has loaded it: loading the system's copy now could break the later
    # import of a package that brings a newer one.
    function = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)["__cxa_demangle"]
    function.restype = type("OwnedString", (ctypes.c_char_p,), {})
    return function


def _demangle(symbol: str) -> str | None:
    try:
        text = _cxa_demangle()(symbol.encode(), None, None, None)
    except OSError:
        return None
    value = text.value
    _libc().free(text)
    return value.decode(errors="replace") if value else None
