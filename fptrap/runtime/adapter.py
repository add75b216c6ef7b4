"""What an adapter can tell the core about its library. Each default says nothing."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import TYPE_CHECKING, Any

from fptrap.cpython.expressions import stored_attributes
from fptrap.model import traits
from fptrap.sensors import owners
from fptrap.sensors.owners import Owner

if TYPE_CHECKING:
    from fptrap._fenv import Event
    from fptrap.model.fault import Fault
    from fptrap.rule.provenance import Origin
    from fptrap.runtime.candidate import Candidate
    from fptrap.runtime.operation import Operation
    from fptrap.values.arrays import Array


class Adapter:
    #: The top-level package whose functions and methods `named_traits` is about.
    package = ""
    named_traits: Mapping[str, int] = {}
    #: The names of functions and methods that choose between their arguments' elements. A birth
    #: that is written in a call of that name waits for the call's result.
    selectors: frozenset[str] = frozenset()

    def start(self) -> None:
        """The library is imported and a watch is open."""

    def adjust(self) -> None:
        """Other watches are open than before, perhaps with other settings."""

    def stop(self) -> None:
        """The last watch has closed."""

    def settle(self) -> None:
        """A watch is closing, or its results are being read."""

    def is_generated(self, code: CodeType) -> bool:
        """Whether the library wrote this code, which would otherwise be the user's."""
        return False

    def traits(self, callee: object) -> int:
        """Bits of `model.traits`, beyond those in `named_traits`."""
        return 0

    def call_traits(self, call: Operation) -> int:
        """Those that depend on a call's operands."""
        return 0

    def only_copies(self, call: Operation, output: Array) -> bool:
        """Whether an output's elements are all its inputs', some of them perhaps repeated."""
        return False

    def read(self, value: object, name: Hashable) -> Array | None:
        """For a report: a value as floats, whatever its type of number; of a table, one column."""
        return None

    def claims(self, value: object) -> bool:
        """Whether the adapter finds the origins of such a result by itself."""
        return False

    def catch_up(self, value: object) -> None:
        """A bad value that it claims has turned up without an origin."""

    def disowns(self, event: Event) -> bool:
        """Whether a trap lies in work whose results the adapter looks at by itself."""
        return False

    def explain(self, call: Operation) -> Event | None:
        """A call in user code has a result with new bad elements. The event's kind and facts are
        taken over; with None, so is any origin that the result has been given meanwhile."""
        return None

    def excuse(self, candidate: Candidate, frame: FrameType) -> str | None:
        """Why a birth that has reached the user's frame is contained all the same."""
        return None

    def describe(self, candidate: Candidate, frame: FrameType) -> None:
        """Add to the facts of a candidate that has just been confirmed in `frame`."""

    def when(self, frame: FrameType) -> dict[str, str]:
        """Such facts as the training step."""
        return {}

    def blamed(self, origin: Origin) -> None:
        """An entry has done harm, and is about to become a fault."""

    def finish(self, fault: Fault, candidate: Candidate) -> None:
        """Add costly facts, and a hint, to a fault that is going to be shown."""


_COUNTING = frozenset(("resize", "getrefcount"))

#: Those that have been started.
active: list[Adapter] = []
#: They know a Python function by its module and name alone. The count of adapters comes third.
_of_functions: dict[tuple[str, str, int], int] = {}


def by_trait(names: Mapping[int, str]) -> dict[str, int]:
    """`named_traits`, from the names that have each trait, with spaces between them."""
    table: dict[str, int] = {}
    for trait, listed in names.items():
        for name in listed.split():
            table[name] = table.get(name, 0) | trait
    return table


def definition(callee: Any) -> tuple[str, str]:
    """The module that defines a callee, and its name there. None of the program's code runs."""
    kind = type(callee)
    if kind is MethodType:
        return definition(callee.__func__)
    if kind is partial:
        # A decorator may hand the function that it wraps to a private helper.
        own = definition(callee.func)
        wrapped = [each for each in callee.args if type(each) is FunctionType]
        return definition(wrapped[0]) if wrapped and own[1].startswith("_") else own
    if kind is FunctionType:
        module, name = callee.__module__, callee.__name__
    elif kind is BuiltinFunctionType:
        owner = callee.__self__
        is_free = owner is None or type(owner) is ModuleType
        module, name = callee.__module__ if is_free else _module_of(owner), callee.__name__
    elif kind is MethodDescriptorType:
        module, name = _module_of(callee.__objclass__), callee.__name__
    elif issubclass(kind, type):
        module, name = _module_of(callee), vars(type)["__name__"].__get__(callee)
    else:
        stored = stored_attributes(callee)
        getter = vars(kind).get("__name__")
        is_compiled = type(getter).__name__ == "getset_descriptor"
        name = getter.__get__(callee) if getter and is_compiled else stored.get("__name__")
        module = stored.get("__module__") or _module_of(kind)
    return module if type(module) is str else "", name if type(name) is str else "__call__"


def _module_of(owner: object) -> object:
    kind = owner if issubclass(type(owner), type) else type(owner)
    try:
        return vars(type)["__module__"].__get__(kind)
    except AttributeError:
        return None


def _python_code(callee: Any) -> CodeType | None:
    kind = type(callee)
    if kind is FunctionType:
        return callee.__code__  # type: ignore[no-any-return]
    if kind is MethodType or kind is partial:
        return _python_code(callee.__func__ if kind is MethodType else callee.func)
    is_class = issubclass(kind, type)
    for base in vars(type)["__mro__"].__get__(callee if is_class else kind):
        method = vars(base).get("__init__" if is_class else "__call__")
        if type(method) is FunctionType:
            return method.__code__
        if method is not None:
            break
    wrapped = None if is_class else stored_attributes(callee).get("__wrapped__")
    return wrapped.__code__ if type(wrapped) is FunctionType else None


def _named_traits(callee: object) -> int:
    module, name = definition(callee)
    package, found = module.partition(".")[0], 0
    for adapter in active:
        found |= adapter.traits(callee)
        found |= adapter.named_traits.get(name, 0) if adapter.package == package else 0
    return found


def traits_of(callee: Any) -> int:
    if type(callee.__func__ if type(callee) is MethodType else callee) is FunctionType:
        key = *definition(callee), len(active)
        if (found := _of_functions.get(key)) is None:
            found = _of_functions[key] = _named_traits(callee)
    else:
        found = _named_traits(callee)
    code = None if found & (traits.FOREIGN | traits.HIDES_FLAGS) else _python_code(callee)
    if code is None:
        return found
    whose = owners.owner_of_code(code)
    if whose == Owner.USER:
        counts = traits.COUNTS_REFERENCES if _COUNTING.intersection(code.co_names) else 0
        return traits.TRANSPARENT | traits.INTERPRETED | counts
    is_slow = whose == Owner.LIBRARY and not found & traits.QUICK
    return found | traits.INTERPRETED | (traits.SLOW if is_slow else 0)
