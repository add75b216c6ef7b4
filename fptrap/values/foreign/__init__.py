"""One reader for every array and table that offers the buffer protocol, DLPack or Arrow's C
interface in host memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fptrap.system import interrupts
from fptrap.values import arrays, search
from fptrap.values.arrays import Array
from fptrap.values.foreign import arrow, dlpack
from fptrap.values.search import Table

#: Called with the type of each array that lies on a device.
device_listeners: list[Callable[[type], None]] = []


def read(value: Any) -> Array | Table | None:
    """None if its numbers are out of reach. Nothing is computed or used up."""
    kind = type(value)
    try:
        if hasattr(kind, "__arrow_c_array__"):
            return _of_columns(value, arrow.of_array(value))
        # A stream may be a query, or a reader that gives each batch once. Those have no size yet.
        if hasattr(kind, "__arrow_c_stream__") and hasattr(kind, "nbytes"):
            return _of_columns(value, arrow.of_stream(value))
        if view := arrays.of_buffer(value):
            return view.labelled(value)
        if hasattr(kind, "__dlpack__"):
            if value.__dlpack_device__()[0] == dlpack.HOST:
                return dlpack.view(value).labelled(value)
            for listener in device_listeners:
                listener(kind)
    except Exception as error:  # Each library refuses in its own way.
        interrupts.pass_on(error)
    return None


def _of_columns(holder: object, columns: arrow.Columns) -> Array | Table:
    if columns.names is None:
        return column(holder, columns.floats)
    return table(holder, columns.names, columns.floats)


def column(holder: object, floats: list[arrow.Column]) -> Array | Table:
    view = floats[0].view(holder) if len(floats) == 1 else None
    return view or table(holder, (), floats)


def table(holder: object, names: Any, floats: list[arrow.Column]) -> Table:
    views = [each.view(holder) for each in floats if each.is_bad()]
    return Table(names, [each for each in views if each], len(floats))


search.register_protocols(read)
search.register(Array, lambda view: view, is_buffer=True)  # One column can stand for itself.
