"""Running a part of the program once more, so that afterwards all is as if it had not run.

It runs in a thread of its own, under a profile function that sees each call before it starts. What
that call's code can name is noted, and put back at the end. What could not be undone is refused.
"""

from __future__ import annotations

import _thread
import builtins
import contextvars
import dis
import functools
import gc
import io
import logging
import random
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, MemberDescriptorType, ModuleType
from typing import Any

import torch

from fptrap.adapters.torch import ops, private
from fptrap.sensors.atomic import Paused
from fptrap.system.patches import Patch, around

#: For a call that waits for something that the program's own thread holds.
MOST_SECONDS = 120
#: How many attributes and items deep an expression is taken to reach.
_DEPTH = 4
_MOST_ITEMS = 256
_MOST_ARRAY_BYTES = 16 << 20
_ABSENT = object()

_OTHER_WORKERS = ("queue", "subprocess", "socket", "multiprocessing", "concurrent", "asyncio")
_IRREVERSIBLE = ops.names("""
    open write input breakpoint remove unlink rename replace mkdir rmdir link symlink truncate
    system fork kill putenv posix_spawn _exit start_new_thread start_joinable_thread
""")
_SYSTEM = ("builtins", "posix", "nt", "io", "_io", "_thread")
_OUTLETS = ("_socket", "_queue", "sqlite3", "mmap")


class Refused(BaseException):
    """The replay cannot go on. The text completes "it was not replayed, as ..."."""


class _Thread(threading.local):
    undo: Undo | None = None


_here = _Thread()


def is_rehearsing() -> bool:
    return _here.undo is not None


class Undo:
    def __init__(self) -> None:
        self.refusal: Refused | None = None
        self._steps: list[Callable[[], object]] = []
        #: What has been noted, by id and name. Holding the objects keeps the ids apart.
        self._noted: dict[tuple[int, str | None], object] = {}
        self._new_storages: set[int] = set()
        self._import: FrameType | None = None

    def refuse(self, reason: str) -> None:
        self.refusal = Refused(reason)
        raise self.refusal

    def _is_new(self, value: object, name: str | None = None) -> bool:
        key = id(value), name
        return key not in self._noted and self._noted.setdefault(key, value) is value

    def restore(self) -> None:
        with private.unobserved():
            while self._steps:
                self._steps.pop()()

    # Tensors

    def before_op(self, overload: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self.refusal:  # The program has caught it.
            raise self.refusal
        if "c10d" in overload.namespace:
            self.refuse("it communicates with other ranks")
        op = ops.op(overload.name())
        for each in (*args, *kwargs.values()):
            if isinstance(each, torch.Generator):
                self.keep_state(each)
            elif type(each).__module__.startswith("torch.distributed"):
                self.refuse("it communicates with other ranks")
        written = op.written(args, kwargs)
        # Their schemas do not say that they write the running statistics.
        statistics = args[1:5] if "batch_norm" in op.base and "backward" not in op.base else ()
        for tensor in (*written, *statistics):
            if isinstance(tensor, torch.Tensor) and _storage(tensor) not in self._new_storages:
                if torch.Tag.inplace_view in overload.tags:
                    self.refuse("it reshapes one of the program's tensors in place")
                learns = any(getattr(each, "requires_grad", 0) for each in op.inputs(args, kwargs))
                if written and learns and torch.is_grad_enabled():
                    self.refuse("it adds to the history of one of the program's tensors")
                self._keep_elements(tensor)

    def after_op(self, overload: Any, result: Any) -> None:
        if private.makes_new_tensors(overload):
            results = result if isinstance(result, tuple | list) else (result,)
            self._new_storages.update(_storage(x) for x in results if isinstance(x, torch.Tensor))

    def _keep_elements(self, tensor: torch.Tensor) -> None:
        with private.unobserved():
            alias, copy = tensor.data, tensor.clone()
        self._steps.append(lambda: alias.copy_(copy))
        if not tensor.is_inference():
            self._steps.append(private.preserved_version(tensor).__exit__)

    def _keep_leaf(self, tensor: torch.Tensor) -> None:
        with private.unobserved():
            if not (tensor.is_leaf and tensor.requires_grad and self._is_new(tensor)):
                return
            data, gradient = tensor.data, tensor.grad

        def put_back() -> None:
            if _storage(tensor) != _storage(data):
                tensor.data = data
            if tensor.requires_grad_().grad is not gradient:
                tensor.grad = gradient

        self._steps.append(put_back)

    # Python's objects

    def on_event(self, frame: FrameType, event: str, callee: Any) -> None:
        if self._import is not None:  # An import cannot be undone, and does no harm.
            self._import = None if event == "return" and frame is self._import else self._import
        elif event == "call":
            self._before_call(frame, frame.f_code, frame.f_globals.get("__name__") or "")
        elif event == "c_call" and _is_programs(frame.f_globals.get("__name__") or ""):
            self._before_builtin(callee)
        elif event == "c_call" and _is_irreversible(callee):
            self.refuse("it writes to a file or a stream")

    def _before_call(self, frame: FrameType, code: CodeType, module: str) -> None:
        if module.startswith("importlib."):
            self._import = frame
        elif code is private.MODULE_CALL:
            self.keep_module(frame.f_locals["self"])
        elif module == "torch.optim.optimizer" and code.co_name == "zero_grad":
            for group in frame.f_locals["self"].param_groups:
                self._keep(group["params"], (), 1)
        elif reason := private.refusal_of(module, code):
            self.refuse(reason)
        elif module.partition(".")[0] in _OTHER_WORKERS and module != "multiprocessing.process":
            self.refuse("it works with other threads or processes")
        elif _is_programs(module):
            if self.refusal:
                raise self.refusal
            self._keep_reach(frame, code)

    def _before_builtin(self, callee: Any) -> None:
        if _is_irreversible(callee):
            self.refuse("it writes to a file or a stream")
        owner = getattr(callee, "__self__", None)
        if not isinstance(owner, torch.Tensor | ModuleType):
            self.keep_state(owner)

    def _keep_reach(self, frame: FrameType, code: CodeType) -> None:
        names, stored_globals, stores_cells = _names_in(code)
        for name in stored_globals:
            self._keep_item(frame.f_globals, name)
        if stores_cells and self._is_new(code):
            for function in gc.get_referrers(code):
                for cell in getattr(function, "__closure__", None) or ():
                    self._keep_cell(cell)
        variables = frame.f_locals
        for value in list(variables.values()):
            self._keep(value, names, _DEPTH)
        outer = [frame.f_globals.get(name) for name in names]
        for value in outer:
            self._keep(value, names, _DEPTH)
        if "next" in names:
            outer += [variables.get(name) for name in code.co_freevars]
            outer += [_attribute(variables.get("self"), name) for name in names]
            if any(issubclass(type(each), Iterator) for each in outer):
                self.refuse("it takes items from an iterator")

    def _keep(self, value: Any, names: tuple[str, ...], depth: int) -> None:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return
        if issubclass(kind, torch.Tensor):
            self._keep_leaf(value)
            return
        if kind is ModuleType and not _is_programs(value.__name__):
            return
        self.keep_state(value)
        parts: list[Any] = []
        if issubclass(kind, list | tuple | deque | dict) and len(value) <= _MOST_ITEMS:
            parts += dict.values(value) if issubclass(kind, dict) else value
        if issubclass(kind, torch.nn.Module):
            self.keep_module(value)
        for name in names:
            if (part := _attribute(value, name)) is not _ABSENT:
                parts.append(part)
            self._keep_attribute(value, name, part)
        for part in parts if depth else ():
            self._keep(part, names, depth - 1)

    def keep_module(self, module: torch.nn.Module) -> None:
        if self._is_new(module):
            for table in (vars(module), *vars(module).values()):
                if isinstance(table, dict | set):
                    self.keep_state(table)
            if "forward" in vars(module):
                vars(module)["forward"] = private.ungraphed(module.forward)
            for parameter in filter(torch.is_tensor, vars(module).get("_parameters", {}).values()):
                self._keep_leaf(parameter)

    def keep_state(self, value: Any) -> None:
        """The contents of a container, an array or a random generator."""
        kind: type = type(value)
        if (saver := _saver_of(kind)) and self._is_new(value, "contents"):
            self._steps.append(saver(value))

    def _keep_item(self, table: dict[str, Any], name: str) -> None:
        if self._is_new(table, name):
            old = table.get(name, _ABSENT)
            remove, put = functools.partial(table.pop, name, None), {name: old}
            self._steps.append(remove if old is _ABSENT else lambda: table.update(put))

    def _keep_attribute(self, owner: Any, name: str, old: Any) -> None:
        for each in (owner, type(owner)) if not isinstance(owner, type) else (owner,):
            if isinstance(each, type):
                known = vars(each).get(name, _ABSENT)
                if type(known) is MemberDescriptorType and each is not owner:
                    if old is not _ABSENT and self._is_new(owner, name):
                        self._steps.append(functools.partial(_put_slot, known, owner, old))
                elif type(known) in (bool, int, float) and self._is_new(each, name):
                    self._steps.append(functools.partial(_put_in_class, each, name, known))
            elif (table := _table_of(each)) is not None:
                self._keep_item(table, name)

    def _keep_cell(self, cell: Any) -> None:
        if gc.get_referents(cell) and self._is_new(cell):
            self._steps.append(
                functools.partial(setattr, cell, "cell_contents", cell.cell_contents)
            )


def _storage(tensor: torch.Tensor) -> int:
    plain = private.innermost(tensor)
    return 0 if plain is None else private.storage_identity(plain)


def _table_of(owner: object) -> dict[str, Any] | None:
    table = object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else None
    return table if type(table) is dict else None


def _attribute(owner: Any, name: str) -> Any:
    """Without running any of the program's code."""
    is_class = isinstance(owner, type)
    table = {} if is_class else _table_of(owner) or {}
    tables = [table, *(table.get(part) for part in ("_modules", "_parameters"))]
    for each in (*tables, *map(vars, (owner if is_class else type(owner)).__mro__)):
        if each and name in each:
            found = each[name]
            if type(found) is not MemberDescriptorType or is_class:
                return found
            try:
                return found.__get__(owner)
            except AttributeError:
                break
    return _ABSENT


def _put_slot(slot: Any, owner: object, old: object) -> None:
    if isinstance(old, int | float) and slot.__get__(owner) == old:
        return
    if slot.__get__(owner) is not old:
        slot.__set__(owner, old)


def _put_in_class(owner: type, name: str, old: object) -> None:
    if vars(owner).get(name) is not old:
        setattr(owner, name, old)


def _save_container(value: Any) -> Callable[[], None]:
    is_dict = isinstance(value, dict)

    def contents() -> list[Any]:
        return [*dict.keys(value), *dict.values(value)] if is_dict else list(value)

    old = contents()

    def put_back() -> None:
        if len(now := contents()) == len(old) and all(map(lambda a, b: a is b, now, old)):
            return
        value.clear()
        if is_dict:
            for key, item in zip(old, old[len(old) // 2 :], strict=False):
                value[key] = item
        else:
            (value.update if isinstance(value, set) else value.extend)(old)

    return put_back


def _save_array(array: Any) -> Callable[[], None]:
    if not array.flags.writeable or array.nbytes > _MOST_ARRAY_BYTES:
        return bool  # type: ignore[return-value]
    return functools.partial(array.__setitem__, ..., array.copy())


@functools.lru_cache(maxsize=1024)
def _saver_of(kind: type) -> Callable[[Any], Callable[[], object]] | None:
    if issubclass(kind, list | dict | set | deque):
        return _save_container
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return lambda source: functools.partial(source.setstate, source.getstate())
    if issubclass(kind, torch.Generator) or kind.__module__ == "numpy.random.mtrand":
        return lambda source: functools.partial(source.set_state, source.get_state())
    if kind.__module__ == "numpy.random._generator":
        return lambda source: functools.partial(
            setattr, source.bit_generator, "state", source.bit_generator.state
        )
    return _save_array if (kind.__module__, kind.__name__) == ("numpy", "ndarray") else None


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], list[str], bool]:
    """The names that it may use, the globals that it assigns, and whether it assigns a nonlocal."""
    stores = [each for each in dis.get_instructions(code) if each.opname.startswith("STORE_")]
    spelt = [each for each in code.co_consts if type(each) is str and each.isidentifier()]
    return (
        (*code.co_names, *spelt),
        [each.argval for each in stores if each.opname == "STORE_GLOBAL"],
        any(each.opname == "STORE_DEREF" and each.argval in code.co_freevars for each in stores),
    )


@functools.cache
def _is_programs(module: str) -> bool:
    """The state of these packages themselves is restored apart, or is only a cache."""
    package = module.partition(".")[0]
    return package not in ("torch", "numpy", "fptrap") and package not in sys.stdlib_module_names


def _is_irreversible(callee: Any) -> bool:
    owner = getattr(callee, "__self__", None)
    if isinstance(owner, ModuleType):
        return owner.__name__ in _SYSTEM and bool(_IRREVERSIBLE(callee.__name__))
    is_stream = issubclass(type(owner), io.IOBase) and callee.__name__ not in ("isatty", "flush")
    return is_stream or type(owner).__module__ in _OUTLETS


def _unless_rehearsing(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return None if is_rehearsing() else original(*args, **kwargs)


#: What the call has shown once, it does not show again.
_MUTES = [
    Patch(owner, name, around(_unless_rehearsing))
    for owner, name in ((builtins, "print"), (logging.Logger, "handle"), (warnings, "_showwarnmsg"))
]
_one_at_a_time = threading.Lock()


def rehearse[Result](run: Callable[[Undo], Result], patches: list[Patch]) -> Result:
    """Raises Refused if `run` cannot be undone, or fails. The `patches` are on meanwhile."""
    undo, done, outcome = Undo(), _thread.allocate_lock(), []

    def work() -> None:
        _here.undo = undo
        try:
            with Paused():
                for source in _shared_generators():
                    undo.keep_state(source)
                outcome.append(run(undo))
        except BaseException as error:
            first_line = str(error).partition("\n")[0]
            reason = f"it failed this time ({type(error).__name__}: {first_line:.60})"
            undo.refusal = undo.refusal or (error if type(error) is Refused else Refused(reason))
        finally:
            done.release()

    if not _one_at_a_time.acquire(timeout=MOST_SECONDS):
        raise Refused("another replay did not end")
    was_collecting = gc.isenabled()
    try:
        gc.disable()  # The finalizers of the program's garbage must be neither refused nor undone.
        for patch in (*_MUTES, *patches):
            patch.apply()
        done.acquire()
        try:
            _thread.start_new_thread(contextvars.copy_context().run, (work,))
        except RuntimeError:
            raise Refused("no thread could be started") from None
        if not done.acquire(timeout=MOST_SECONDS):
            undo.refuse("it did not end")
    except BaseException:
        undo.refusal = undo.refusal or Refused("it was interrupted")
        raise
    finally:
        for patch in (*_MUTES, *patches):
            patch.undo()
        if was_collecting:
            gc.enable()
        _one_at_a_time.release()
    if not outcome:
        raise undo.refusal or Refused()
    return outcome[0]


def _shared_generators() -> list[object]:
    numpy = sys.modules.get("numpy.random")
    shared = [random.random.__self__, torch.default_generator]  # type: ignore[attr-defined]
    return shared + ([numpy.random.__self__] if numpy else [])


class Undoing:
    """Within a rehearsal: the program's code runs in here, and is undone on the way out."""

    def __init__(self, undo: Undo) -> None:
        self._undo = undo

    def __enter__(self) -> None:
        sys.setprofile(self._undo.on_event)

    def __exit__(self, *exception: object) -> None:
        sys.setprofile(None)
        self._undo.restore()
