from fptrap.cpython.bytecode cimport CodeMap


cpdef enum Owner:
    OURS = 1
    STANDARD
    # The part of the standard library that runs tasks for other threads and processes.
    EXECUTOR
    LIBRARY
    USER
    # Only as an answer of `classify`: a library wrote this code, whoever has its file.
    GENERATED

cpdef enum:
    MOST_FRAMES = 200


cpdef int owner(frame) except -1
cdef int owner_of(frame, CodeMap mapped) except -1
cdef int known_owner(code) noexcept
cdef int running_owner(code) noexcept
cpdef object program_frame(frame=*)
cpdef object user_frame(frame)
