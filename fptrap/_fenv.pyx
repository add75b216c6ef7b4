"""The floating-point environment, and the door to the signal handler."""

import atexit
import sys
from collections import deque

cimport cython
from cpython.exc cimport PyErr_Fetch
from cpython.object cimport PyObject

from fptrap.cpython.frames cimport (
    PyEval_GetFrame,
    PyFrameObject,
    PyThreadState_Get,
    fp_extend_recursion,
    fp_frame_identity,
)

from fptrap.model import kinds
from fptrap.system.originals import os


cdef extern from "<fenv.h>":
    int C_INVALID "FE_INVALID", C_DIVBYZERO "FE_DIVBYZERO", C_OVERFLOW "FE_OVERFLOW"
    int C_UNDERFLOW "FE_UNDERFLOW", C_INEXACT "FE_INEXACT", C_ALL_EXCEPT "FE_ALL_EXCEPT"
    int c_feclearexcept "feclearexcept"(int)
    int c_fetestexcept "fetestexcept"(int)
    int c_feraiseexcept "feraiseexcept"(int)
    ctypedef struct fenv_t:
        pass
    ctypedef int fexcept_t
    int feholdexcept(fenv_t *environment)
    int fesetenv(const fenv_t *environment)
    int fegetexceptflag(fexcept_t *state, int flags)
    int fesetexceptflag(const fexcept_t *state, int flags)


cdef extern from "fptrap/_native/traps.h":
    int FP_NATIVE_DEPTH
    const char *fp_unsupported()
    bint fp_install(const fp_wakers *wakers, bint may_step)
    void fp_watch(bint open, int kinds, bint strict)
    void fp_watch_here(int kinds)
    int fp_armed_here()
    int FP_MASKS_LOST, FP_BLOCKING_THREAD_ENDED
    int fp_take_gaps()
    void fp_note_lost_masks()
    void fp_rearm()
    unsigned fp_pause()
    void fp_resume(unsigned saved)
    bint fp_is_paused()
    bint fp_needs_attention() nogil
    bint fp_is_only_loading()
    bint fp_take_own(fp_event *event)
    bint fp_take_from_worker(fp_event *event)
    uint64_t fp_see_workers(bint returning_from_call)
    bint fp_has_unseen_workers()
    bint fp_has_own_division()
    int fp_lost_events()
    bint fp_refresh()
    bint fp_needs_refresh()
    unsigned fp_mute()
    int fp_unmute(unsigned saved)
    int fp_thread_state(int thread)
    void fp_signal_thread(int thread)
    bint fp_may_have_faulted(int thread) nogil
    void fp_forget_flags(int thread)
    const char *fp_library_at(uintptr_t address, uintptr_t *bias)
    struct fp_segment:
        uintptr_t address, size, offset, stored
    bint fp_writable_data(const char *path, fp_segment *segment)
    void fp_before_exit()
    void *fp_replacement(const char *name)
    void fp_unblock_threads_of(const char *file)
    void fp_redirect_within(const char *file, const char *name, void *replacement, void **original)


cdef extern from "fptrap/_native/divisions.h":
    void fp_catch_divisions(bint open)
    void fp_prepare_confinement()
    bint fp_can_confine()
    bint fp_end_division()
    fp_event *fp_unseen_division() nogil
    void fp_see_division()


cdef extern from "fptrap/_native/endings.h":
    void fp_learn_stderr(bint is_stderr)
    bint fp_has_stderr()
    void fp_prepare_holding()
    void fp_hold_text(const char *text, size_t length)
    bint fp_take_held_text()
    int (*fp_say_last_words)(const fp_event *division, const char *deed) noexcept nogil
    int fp_status_in_place_of_zero
    void fp_speak_at_exit()


cdef extern from "fptrap/cpython/jit.h":
    bint fp_rest_jit(bint rests)


cdef extern from "Python.h":
    str PyUnicode_DecodeFSDefault(const char *path)


ctypedef int (*Raiser)(int) noexcept

FE_INVALID = C_INVALID
FE_DIVBYZERO = C_DIVBYZERO
FE_OVERFLOW = C_OVERFLOW
FE_UNDERFLOW = C_UNDERFLOW
FE_INEXACT = C_INEXACT
FE_ALL_EXCEPT = C_ALL_EXCEPT
NATIVE_DEPTH = FP_NATIVE_DEPTH

#: Whether this build and this kernel can turn an integer division into an exception.
CAN_SKIP_DIVISION = fp_can_confine()

#: An Inf comes before the NaN that is made from it.
BITS = {
    kinds.DIVBYZERO: FE_DIVBYZERO,
    kinds.OVERFLOW: FE_OVERFLOW,
    kinds.INVALID: FE_INVALID,
    kinds.UNDERFLOW: FE_UNDERFLOW,
    kinds.INEXACT: FE_INEXACT,
}


def feclearexcept(int flags):
    return c_feclearexcept(flags)


cpdef int fetestexcept(int flags) noexcept:
    return c_fetestexcept(flags)


def feraiseexcept(int flags):
    # Our own library is not redirected, and an overflow has to be seen like any other.
    cdef Raiser redirected = <Raiser>fp_replacement("feraiseexcept")
    return redirected(flags) if redirected else c_feraiseexcept(flags)


@cython.freelist(8)
cdef class Event:
    """A sensor's "look now": something of one kind happened within one Python instruction.

    An adapter that saw a birth for itself passes the bad `value`, and `facts` for the Fault.
    """

    def __init__(self, str kind, value=None, dict facts=None, Cause cause=VALUE):
        self.kind = kind
        self.cause = cause
        self.value = value
        self.facts = facts

    @property
    def unfinished(self):
        """Whether the rest of the call ran with this kind masked, so a birth may have gone by."""
        return bool(self.raw.unfinished)

    @property
    def examined(self):
        """Whether the user's native code tests for a NaN or Inf right after this birth."""
        return bool(self.raw.examined)

    @property
    def in_worker(self):
        return self.raw.depth > 0 and self.raw.frame == NULL

    @property
    def addresses(self):
        """The native stack as (library or None, offset), innermost first."""
        cdef uintptr_t bias
        cdef const char *library
        cdef list found = []
        for address in self.raw.addresses[:self.raw.depth]:
            library = fp_library_at(address, &bias)
            if not library:
                found.append((None, address))
            else:
                found.append((PyUnicode_DecodeFSDefault(library) or EXECUTABLE, address - bias))
        return found

    @property
    def operation(self):
        """The fields of struct fp_operation, or None."""
        cdef fp_operation *raw = &self.raw.operation
        if not raw.decoded:
            return None
        return {
            "vex": raw.vex, "map": raw.map, "opcode": raw.opcode, "prefix": raw.prefix,
            "wide": raw.wide, "broadcast": raw.broadcast, "signed": raw.is_signed,
            "size": raw.bytes, "lanes": raw.lanes,
            "reg": raw.reg[:64], "vvvv": raw.vvvv[:64], "rm": raw.rm[:64] if raw.has_rm else None,
            "xmm1": raw.xmm1[:8],
        }


cdef str EXECUTABLE = None


cdef tuple KINDS = tuple(BITS)
cdef int[5] KIND_BITS = list(BITS.values())


cdef list flag_events(int flags):
    cdef list events = []
    cdef Event event
    cdef int index
    for index in range(len(KINDS)):
        if flags & KIND_BITS[index]:
            event = Event.__new__(Event)
            event.kind, event.cause = KINDS[index], FLAG
            events.append(event)
    return events


cdef int add_events(list events, const fp_event *raw) except -1:
    cdef Event event
    made = flag_events(raw.kinds) if raw.kinds else [Event(kinds.INTDIV)]
    for event in made:
        event.raw = raw[0]
        event.cause = <Cause>raw.cause
    events += made
    return 0


cdef list own_events():
    cdef fp_event raw
    cdef list events = []
    while fp_take_own(&raw):
        add_events(events, &raw)
    if fp_unseen_division():
        add_events(events, fp_unseen_division())
        fp_see_division()
    return events


cdef object from_workers = deque(maxlen=256)


cdef void drop_own_events() noexcept:
    cdef fp_event raw
    while fp_take_own(&raw):
        pass


cdef bint has_division() noexcept:
    return fp_unseen_division() != NULL or fp_has_own_division()


cdef bint has_unseen_workers() noexcept:
    return fp_has_unseen_workers()


cdef uint64_t see_workers(bint returning_from_call) noexcept:
    """Workers' events with a serial above the result may belong to this thread's present call."""
    return fp_see_workers(returning_from_call)


cdef list worker_events(uint64_t seen):
    """The events of threads without Python frames, from after `seen`."""
    cdef fp_event raw
    cdef list events = []
    cdef set workers = set()
    while fp_take_from_worker(&raw):
        add_events(events, &raw)
        workers.add(raw.thread)
    for thread in workers:
        fp_signal_thread(thread)
    from_workers.extend(events)
    events = []
    for event in reversed(from_workers):
        if (<Event>event).raw.serial <= seen:
            break
        if not (<Event>event).claimed:
            events.insert(0, event)
    return events


cdef int sweep_flags(int watched) noexcept:
    cdef int flags = c_fetestexcept(watched)
    if flags:
        c_feclearexcept(flags)
    return flags


cdef void restore_flags(int flags) noexcept:
    """Set flags without a trap."""
    cdef fenv_t environment
    cdef fexcept_t raised
    feholdexcept(&environment)
    c_feraiseexcept(flags)
    fegetexceptflag(&raised, flags)
    fesetenv(&environment)
    fesetexceptflag(&raised, flags)


cdef class AfterExitHandlers:
    """atexit lets go of its handlers once all have run, so this comes after the program's own."""

    cdef bint called

    def __call__(self):
        self.called = True

    def __dealloc__(self):
        if self.called:
            fp_before_exit()


cdef bint install(const fp_wakers *wakers, bint may_step) noexcept:
    global EXECUTABLE
    EXECUTABLE = os.path.realpath("/proc/self/exe")
    atexit.register(AfterExitHandlers())
    return fp_install(wakers, may_step)


cdef bint needs_attention() noexcept nogil:
    return fp_needs_attention() or fp_unseen_division() != NULL


cdef bint is_only_loading() noexcept:
    return fp_is_only_loading() and fp_unseen_division() == NULL


cdef bint needs_refresh() noexcept:
    return fp_needs_refresh()


cdef unsigned mute() noexcept:
    return fp_mute()


cdef int unmute(unsigned saved) noexcept:
    return fp_unmute(saved)


cdef void rearm() noexcept:
    fp_note_lost_masks()
    fp_rearm()


cpdef bint is_paused() noexcept:
    return fp_is_paused()


cpdef unsigned pause() noexcept:
    """Hide this thread's arithmetic from the sensors and from the program, until resume()."""
    fp_note_lost_masks()
    return fp_pause()


cpdef void resume(unsigned saved) noexcept:
    fp_resume(saved)


def unsupported():
    """Why this build cannot trap, or None."""
    cdef const char *reason = fp_unsupported()
    return reason.decode() if reason else None


def watch(bint is_open, int watched, bint strict):
    fp_watch(is_open, watched, strict)


def catch_divisions(bint is_open):
    """In place of watch(), where traps do not work."""
    fp_catch_divisions(is_open)


def rest_jit(bint rests):
    """Switch CPython's JIT off, or back on. Returns whether it is off because of that."""
    return fp_rest_jit(rests)


def watch_here(int watched):
    fp_watch_here(watched)


def armed_here():
    return fp_armed_here()


def take_gaps():
    """What the trap sensor has missed since the last call, as phrases for "not watched"."""
    cdef int gaps = fp_take_gaps()
    found = []
    if gaps & FP_MASKS_LOST:
        found.append("part of a thread's run, after native code switched the traps off")
    if gaps & FP_BLOCKING_THREAD_ENDED:
        found.append("threads that block SIGFPE, and have ended")
    if fp_lost_events():
        found.append("some traps, when more came at once than could be kept")
    return found


def refresh():
    return fp_refresh()


def thread_state(int thread):
    return fp_thread_state(thread)


def signal_thread(int thread):
    fp_signal_thread(thread)


def may_have_faulted(int thread):
    """Whether a thread that blocks SIGFPE has computed anything that may have gone wrong."""
    cdef bint answer
    with nogil:
        answer = fp_may_have_faulted(thread)
    return answer


def forget_flags(int thread):
    fp_forget_flags(thread)


def writable_data(str path):
    """A library's static variables: their address and size, in memory and in its file. Or None."""
    cdef fp_segment data
    if not fp_writable_data(os.fsencode(path), &data):
        return None
    return data.address, data.size, data.offset, data.stored


def replacement(str name):
    """The address of what redirected code calls in place of a function, or 0."""
    return <uintptr_t>fp_replacement(name.encode())


cdef list kept_texts = []


def unblock_threads_of(str file):
    """Let the new threads of one library be armed, although it starts them with signals blocked."""
    kept_texts.append(file.encode())
    fp_unblock_threads_of(kept_texts[-1])


cdef void redirect_within(
    const char *file, const char *name, void *replacement, void **original
) noexcept:
    fp_redirect_within(file, name, replacement, original)


def end_division():
    """Let this thread go on freely, as it is about to get the exception for an integer division.

    Returns False if it is owed none. Ends the process if the made-up quotient has got out.
    """
    return fp_end_division()


cdef object last_words = None, before_fatal_division = None


def set_last_words(speak):
    """Have `speak()` called if native code exits, or if a division has to end the process.

    It gets the GIL and a few seconds. What it returns takes the place of an exit status of 0.
    """
    global last_words
    last_words = speak
    fp_speak_at_exit()


def exit_with(int status):
    """After set_last_words: have this take the place of the interpreter's own exit status of 0."""
    global fp_status_in_place_of_zero
    fp_status_in_place_of_zero = status


def on_fatal_division(report):
    """Have `report(event, frame, deed, is_last)` come before the last words in that case.

    The event is None once its exception has been raised, and the frame if no Python code called.
    The deed is None if ctypes is about to catch the division, as it does on Windows.
    """
    global before_fatal_division
    before_fatal_division = report


cdef int say_last_words(const fp_event *division, const char *deed) noexcept with gil:
    cdef PyObject *dropped[3]
    PyErr_Fetch(&dropped[0], &dropped[1], &dropped[2])
    fp_extend_recursion(PyThreadState_Get(), 200)
    if deed:  # This may be a signal handler, whose masks are no sign of a gap.
        fp_resume(fp_pause())
    cdef list events = []
    frame = <object>PyEval_GetFrame() if PyEval_GetFrame() else None
    if division:
        add_events(events, division)
        while frame is not None and fp_frame_identity(<PyFrameObject *>frame) != division.frame:
            frame = frame.f_back
    if division and not deed:
        before_fatal_division(events[0], frame, None, False)
        return 0
    if deed and before_fatal_division:
        before_fatal_division(events[0] if events else None, frame, deed.decode(), not last_words)
    return (last_words() or 0) if last_words else 0


def has_stderr():
    """False if descriptor 2 has been closed, and may now be one of the program's files."""
    return fp_has_stderr()


def hold_text(bytes text not None):
    """Write this to descriptor 2 in a second, or before a fatal signal, unless it is taken back."""
    fp_hold_text(text, len(text))


def take_held_text():
    """Forget all that is held. Returns whether it has been written."""
    return fp_take_held_text()


fp_say_last_words = say_last_words
fp_learn_stderr(sys.__stderr__ is not None)
fp_prepare_holding()
fp_prepare_confinement()
