cdef extern from "fptrap/cpython/room.h":
    object fp_call_with_room(function, tuple arguments)
