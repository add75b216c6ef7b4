"""What the expression behind an instruction names, read from the bytecode.

This stands in where the operands themselves are gone or were never in reach.
"""

from __future__ import annotations

import bisect
import dis
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

from fptrap.cpython.bytecode import Role, code_map, variable

_MISSING = object()
_OPTIMIZED = 1
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_VARIABLE_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
#: How many instructions away the rest of a statement is looked for.
_REACH = 400


class _Instruction(NamedTuple):
    offset: int
    name: str
    value: object


def _instructions(code: CodeType) -> list[_Instruction]:
    mapped = code_map(code)
    if "instructions" not in mapped.memo:
        mapped.memo["instructions"] = [
            _Instruction(each.offset, each.opname, each.argval)
            for each in dis.get_instructions(code)
            if mapped.head(each.offset) == each.offset
        ]
    instructions: list[_Instruction] = mapped.memo["instructions"]
    return instructions


def _index(code: CodeType, offset: int) -> int:
    return bisect.bisect_left(_instructions(code), (code_map(code).head(offset),))


def _operand_code(code: CodeType, offset: int) -> list[_Instruction]:
    """The instructions that compute the operands of the one at `offset`."""
    mapped, instructions = code_map(code), _instructions(code)
    start = end = _index(code, offset)
    base = mapped.depths(offset)[0]
    while start > 0 and mapped.depths(instructions[start].offset)[1] > base:
        start -= 1
    return instructions[start:end]


def _names(instruction: _Instruction, operations: tuple[str, ...]) -> list[str]:
    """The variables that an instruction loads, or stores; since 3.13 it may handle two."""
    if not isinstance(instruction.value, tuple):
        return [str(instruction.value)] if instruction.name.startswith(operations) else []
    halves = instruction.name.startswith(operations), f"_{operations[0]}" in instruction.name
    return [name for name, wanted in zip(instruction.value, halves, strict=False) if wanted]


def _look_up(frame: FrameType, name: str) -> object:
    if frame.f_code.co_flags & _OPTIMIZED:
        value = variable(frame, name, _MISSING)
    else:
        names = frame.f_locals
        value = dict.get(names, name, _MISSING) if isinstance(names, dict) else _MISSING
        value = variable(frame, name, _MISSING) if value is _MISSING else value
    if value is _MISSING:
        value = dict.get(frame.f_globals, name, frame.f_builtins.get(name))
    return value


def _attribute(owner: object, name: str) -> object:
    """A stored attribute. For a computed one the owner stands in, as no code may be run."""
    try:
        descriptor = next(
            vars(base)["__dict__"] for base in type.mro(type(owner)) if "__dict__" in vars(base)
        )
    except StopIteration:
        return owner
    if type(descriptor).__name__ not in ("getset_descriptor", "member_descriptor"):
        return owner
    stored = descriptor.__get__(owner)
    return stored.get(name, None if type(owner) is ModuleType else owner)


def named_values(frame: FrameType, offset: int) -> list[object]:
    """The variables, attributes and constants among an instruction's operands, in order."""
    values: list[object] = []
    on_top = False
    for instruction in _operand_code(frame.f_code, offset):
        if instruction.name in _ATTRIBUTE_LOADS and on_top:
            values[-1] = _attribute(values[-1], str(instruction.value))
        elif instruction.name in _CONSTANT_LOADS:
            values.append(instruction.value)
            on_top = True
        else:
            names = _names(instruction, _VARIABLE_LOADS)
            values += [_look_up(frame, name) for name in names]
            on_top = bool(names)
    return values


def stored_values(frame: FrameType, offset: int) -> list[object]:
    """The variables that took an instruction's result, for a frame that has moved on since."""
    values: list[object] = []
    following = _instructions(frame.f_code)[_index(frame.f_code, offset) + 1 :]
    for instruction in following:
        names = _names(instruction, _VARIABLE_STORES)
        if not names and not instruction.name.startswith("UNPACK_"):
            break
        values += [_look_up(frame, name) for name in names]
    return values


def is_starred_call(code: CodeType, offset: int) -> bool:
    return _instructions(code)[_index(code, offset)].name == "CALL_FUNCTION_EX"


def callee_name(code: CodeType, offset: int) -> str | None:
    """The last name in what a call calls: "where" for `np.where(...)`."""
    mapped = code_map(code)
    key = "callee", offset
    if key not in mapped.memo:
        arguments_start = mapped.depths(offset)[0] + 2
        names: list[str | None] = [None]
        for instruction in _operand_code(code, offset):
            if mapped.depths(instruction.offset)[2] <= arguments_start:
                names += _names(instruction, _VARIABLE_LOADS + _ATTRIBUTE_LOADS)
        mapped.memo[key] = names[-1]
    name: str | None = mapped.memo[key]
    return name


def enclosing_calls(code: CodeType, offset: int) -> Iterator[int]:
    """The offsets of the calls in whose arguments an instruction is written, innermost first."""
    mapped = code_map(code)
    start = _index(code, offset) + 1
    for instruction in _instructions(code)[start : start + _REACH]:
        if mapped.depths(instruction.offset)[1] == 0:
            return
        if mapped.role(instruction.offset) == Role.CALL:
            operands = _operand_code(code, instruction.offset)
            if operands and operands[0].offset <= offset:
                yield instruction.offset


def parameters(frame: FrameType) -> list[object]:
    """The present values of a function's parameters."""
    code = frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & 0b1100).bit_count()
    return [variable(frame, name) for name in code.co_varnames[:count]]


def local_values(frame: FrameType) -> list[object]:
    code = frame.f_code
    return [variable(frame, name) for name in code.co_varnames + code.co_cellvars]
