"""Reading arrays through the buffer protocol, DLPack and Arrow's C interface."""

import copy
import ctypes
import math

import numpy as np
import pytest

import fptrap
from fptrap.values import foreign, search
from fptrap.values.arrays import INF, NAN

pa = pytest.importorskip("pyarrow")
nan, inf = math.nan, math.inf


def bad_elements(value):
    """By column, the positions of the NaNs and Infs."""
    found = search.Search([value], NAN | INF, most_bad=10).bad
    return {view.name: view.find(NAN | INF, most=10)[0] for view in found}


def with_nulls(values, is_null):
    """The values stay in the slots of the nulls."""
    validity = np.packbits(~np.array(is_null), bitorder="little")
    buffers = [pa.py_buffer(validity), pa.py_buffer(np.array(values))]
    return pa.Array.from_buffers(pa.float64(), len(values), buffers)


class Tensor:
    def __init__(self, array, device=1):
        self._exporter, self._device = lambda: array, device

    def __dlpack__(self):
        return self._exporter().__dlpack__()

    def __dlpack_device__(self):
        return self._device, 0


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_arrow_array_is_read_in_place(dtype):
    array = pa.array(np.array([1, nan, inf], dtype))
    view = foreign.read(array)
    assert view.extent()[0] == array.buffers()[1].address
    assert (view.dtype, view.count(NAN), view.count(INF)) == (dtype, 1, 1)


def test_slot_of_a_null_is_no_nan():
    array = with_nulls([nan, 1.0, nan, inf], [True, False, False, True])
    assert bad_elements(array) == {None: [(2,)]}
    assert bad_elements(array.slice(0, 2)) == {}


def test_validity_of_a_slice_is_read_from_its_offset():
    is_null = np.arange(5000) != 4099
    array = with_nulls([nan] * 5000, is_null)
    assert bad_elements(array.slice(13)) == {None: [(4086,)]}
    assert bad_elements(array.slice(4100)) == {}


def test_rows_are_counted_across_chunks():
    chunks = [
        pa.array([1.0, None]),
        pa.array([], pa.float64()),
        with_nulls([nan, inf], [True, False]),
    ]
    table = pa.table({"text": list("abcd"), "x": pa.chunked_array(chunks), "y": [1.0] * 4})
    assert bad_elements(table) == {"x": [(3,)]}
    assert list(foreign.read(table).names) == ["text", "x", "y"]


def test_structs_and_lists_are_opened():
    hidden = pa.array([True, False])
    table = pa.table(
        {
            "point": pa.StructArray.from_arrays([pa.array([nan, inf])], ["x"], mask=hidden),
            "path": pa.array([[nan], [1.0, nan]]),
            "pair": pa.FixedSizeListArray.from_arrays(pa.array([nan, nan, 1, inf]), 2, mask=hidden),
        }
    )
    assert bad_elements(table) == {"point.x": [(1,)], "path": [(0,), (2,)], "pair": [(3,)]}
    assert bad_elements(table.slice(1))["path"] == [(1,)]


def test_stream_that_can_be_read_once_is_left_alone():
    reader = pa.table({"x": [nan]}).to_reader()
    assert search.Search([reader], NAN).opaque is type(reader)
    assert reader.read_all().num_rows == 1


def test_reading_keeps_no_memory():
    before = pa.total_allocated_bytes()
    assert bad_elements(pa.table({"x": pa.chunked_array([[nan], [1.0] * 1000])}))
    assert pa.total_allocated_bytes() == before


def test_dlpack_with_strides():
    array = np.zeros((3, 4), "float32")
    array[2, 1] = inf
    assert bad_elements(Tensor(array.T[1:])) == {None: [(0, 2)]}
    assert foreign.read(Tensor(np.arange(3))).size == 0


def test_dlpack_on_another_device_is_opaque():
    assert search.Search([Tensor(np.array([nan]), device=2)], NAN).opaque is Tensor


def test_an_array_on_another_device_is_named_as_unwatched():
    with fptrap.enabled() as watch:
        copy.copy(Tensor(np.ones(1), device=2))
    assert watch.unwatched == ["the arithmetic of test_foreign on a device"]


def test_buffer_of_an_unknown_type():
    assert bad_elements((ctypes.c_double * 2)(1.0, nan)) == {None: [(1,)]}
