"""Checks by value: which instructions are looked at without any trap, and on what budget.

Each instruction of user code is checked for its first runs. After that it costs nothing, unless it
calls something slow, whose result is glanced at for good, or a new origin is being followed. The
budgets count runs and elements, never time.
"""

import weakref
from types import BuiltinFunctionType, FunctionType, MethodType

from cpython.method cimport PyMethod_GET_FUNCTION
from cpython.object cimport Py_TYPE, PyObject
from cpython.type cimport PyType_IsSubtype
from libc.string cimport strcmp

from fptrap cimport _fenv
from fptrap.cpython cimport hooks
from fptrap.cpython.bytecode cimport (
    AFTER_ARITHMETIC,
    BEFORE_CALL,
    BEFORE_MATMUL,
    BEFORE_OPERATOR,
    CALL,
    COMPARISON,
    FETCH,
    FIRST_LOOKS,
    FIRST_POLLS,
    FORMAT,
    OPERATOR,
    OTHER,
    STORE,
    code_map,
)
from fptrap.cpython.frames cimport PyFrameObject, fp_frame_slot
from fptrap.sensors.flags cimport flags
from fptrap.sensors.owners cimport EXECUTOR, USER, program_frame
from fptrap.sensors.steps cimport (
    NEXT,
    NO_RESULT,
    callee_of,
    make_step,
    top_of_stack,
    wait,
    wait_quietly,
    waiting,
)
from fptrap.values cimport search
from fptrap.values.arrays cimport INF, NAN, Array, remember
from fptrap.values.ndarrays cimport FLOAT64, fields_of

from fptrap.model import traits as named


cdef extern from "Python.h":
    """
    #define fp_definition(function) ((void *)((PyCFunctionObject *)(function))->m_ml)
    """
    void *fp_definition(object function)
    Py_ssize_t Py_REFCNT(object)


cdef enum:
    # A look that scans so many elements counts as two, and a pass through the rule as eight.
    WORK_PER_LOOK = 50000
    RULE_WORK = 7 * WORK_PER_LOOK
    OBJECTS_PER_LOOK = 50
    FOLLOWING_LOOKS = 1000
    LINGERING_EVENTS = 20000
    # Output is slow anyway, and the last place at which a value can be caught.
    LOOKS_AT_OUTPUT = 4096
    # How many objects of a call's operands are looked at before it runs.
    MOST_BEFORE = 2000
    # The flags backend goes on polling an operation on so many elements, beside which it is cheap.
    LARGE = 2000

cdef int TRANSPARENT = named.TRANSPARENT, INTERPRETED = named.INTERPRETED, SHOWS = named.SHOWS
cdef int IGNORES_VALUES = named.IGNORES_VALUES, COUNTS_REFERENCES = named.COUNTS_REFERENCES
cdef int SLOW = named.SLOW, FOREIGN = named.FOREIGN, HIDES_FLAGS = named.HIDES_FLAGS
cdef int IN_PLACE = named.IN_PLACE, UPDATES = named.UPDATES, ONLY_READS = named.ONLY_READS
cdef int COUNTS_WEAK_REFERENCES = named.COUNTS_WEAK_REFERENCES
cdef int ALWAYS = named.REJECTS | named.COUNTS_REFERENCES
cdef object METHOD_DESCRIPTOR = type(list.append)


cdef class Before:
    """The bad data in the operands of an instruction that may write into them."""

    cdef readonly object operands
    cdef readonly int bits
    #: How many bad elements each holder had, by its id and the column's name.
    cdef readonly dict counts

    def __init__(self, operands, search.Floats floats):
        cdef Array view
        cdef search.Search found
        remember(True)
        try:
            found = search.Search(operands, NAN | INF, floats, None, MOST_BEFORE, MOST_BEFORE)
            self.operands = operands
            self.bits, self.counts = found.bits, None if found.cut_short else {}
            for view in () if found.cut_short else found.bad:
                self.counts[id(view.holder), view.name] = view.count(NAN | INF)
        finally:
            remember(False)


cdef class Checks:
    cdef bint polls_libraries(self) noexcept:
        return self.is_everywhere or (flags.polled and (waiting.loud or self.lingering > 0))

    cdef bint polls_at(self, CodeMap mapped, int offset) noexcept:
        cdef Instruction *instruction = mapped.at(offset)
        cdef int wanted = BEFORE_CALL | BEFORE_MATMUL | AFTER_ARITHMETIC
        if not self.is_on or mapped.owner < EXECUTOR:
            return False
        if mapped.owner != USER:
            self.lingering -= self.lingering > 0 and not waiting.loud
            wanted |= BEFORE_OPERATOR if self.threaded_type is not None else 0
            return instruction.occasions & wanted and self.polls_libraries()
        if instruction.looks > 0 or (flags.polled and instruction.polls > 0):
            return True
        if instruction.role != OTHER and (self.is_unlimited or self.following > 0):
            return True
        if flags.polled and instruction.follows_loop and instruction.clean_looks < FIRST_LOOKS:
            return True
        return instruction.previous >= 0 and self.looks_after(&mapped.units[instruction.previous])

    cdef bint looks_after(self, Instruction *instruction) noexcept:
        return instruction.role != OTHER and (
            instruction.is_glanced_at
            or instruction.looks > 0
            or self.is_unlimited
            or self.following > 0
            or (flags.polled and instruction.polls > 0)
        )

    cdef bint is_review_due(self) noexcept:
        """Whether to look if an origin's values are all gone: at first often, then ever less."""
        if self.following <= 0:
            return False
        self.since_origin += 1
        return self.since_origin < 12 or not self.since_origin & (self.since_origin - 1)

    cdef int traits(self, Instruction *instruction, callee) except -1:
        # The address is only compared. Should another callee get it, the traits are stale.
        cdef void *identity = <void *>callee
        if type(callee) is MethodType:
            identity = PyMethod_GET_FUNCTION(callee)
        elif type(callee) is BuiltinFunctionType:
            identity = fp_definition(callee)
        if instruction.callee != identity:
            saved = _fenv.pause()
            try:
                instruction.traits = self.traits_of(callee)
            finally:
                _fenv.resume(saved)
            if instruction.traits & SHOWS and not instruction.callee:
                instruction.looks = LOOKS_AT_OUTPUT
            instruction.callee = identity
            instruction.is_glanced_at = instruction.traits & SLOW != 0
        return instruction.traits

    cdef void charge(self, Instruction *instruction, Py_ssize_t work) noexcept:
        cdef int looks = <int>min(work // WORK_PER_LOOK, LOOKS_AT_OUTPUT)
        instruction.looks = max(instruction.looks - looks, 0)
        self.following = max(self.following - looks, 0)

    cdef void charge_rule(self, Instruction *instruction, Py_ssize_t objects) noexcept:
        """A value may lie in a web of objects, which the rule then goes through at each use."""
        self.charge(instruction, objects // OBJECTS_PER_LOOK * WORK_PER_LOOK)

    cdef int prepare(self, frame, CodeMap mapped, Instruction *instruction) except -1:
        """Hold the operands of an instruction that is about to run, if it is to be looked at."""
        cdef bint is_users = mapped.owner == USER
        cdef bint is_checked = is_users and (
            instruction.looks > 0 or self.is_unlimited or self.following > 0
        )
        cdef bint is_polled = flags.polled and (instruction.polls > 0 or not is_users)
        if instruction.role == OTHER or instruction.iterates or not (is_checked or is_polled):
            return 0
        cdef int traits = 0
        if instruction.role == CALL:
            traits = self.traits(instruction, callee_of(frame, instruction))
        if is_checked:
            instruction.runs = min(instruction.runs + 1, 2)
            self.charge(instruction, WORK_PER_LOOK)
            instruction.looks = FIRST_LOOKS if traits & ALWAYS else instruction.looks
        elif instruction.role != CALL and instruction.role != OPERATOR:
            return 0
        if traits & (TRANSPARENT | IGNORES_VALUES) or are_finite_numbers(frame, instruction):
            if not (self.is_blind and instruction.role == OPERATOR):
                return 0
        cdef list operands = mapped.operands(frame, 2 * instruction.head, False)
        if traits & COUNTS_WEAK_REFERENCES == COUNTS_WEAK_REFERENCES:
            self.release(operands or ())
        if traits & COUNTS_REFERENCES:
            return 0
        cdef Py_ssize_t work = search.work()
        saved = _fenv.pause()
        try:
            is_unflagged = is_polled and self.hides_flags(instruction, operands, traits)
            # A flag comes too late for the operands, which its report wants.
            may_flag = is_checked and instruction.role == OPERATOR
            may_flag |= instruction.role == CALL and not traits & INTERPRETED
            is_checked = is_checked and self.is_of_interest(instruction, operands, traits)
            if not (is_checked or is_unflagged or (is_polled and may_flag)):
                return 0
            step = wait_quietly(frame, mapped, instruction)
            if operands and (instruction.role == STORE or mapped.is_in_place(instruction)):
                spare_temporaries(operands, mapped, instruction)
            step.operands, step.traits = operands, traits
            step.starred_callee = callee_of(frame, instruction) if operands is None else None
            step.is_checked, step.is_unflagged = is_checked, is_unflagged
            if operands:
                self.look_before(step, instruction)
        finally:
            _fenv.resume(saved)
        self.charge(instruction, search.work() - work)
        if flags.polled and is_checked and (instruction.role != CALL or traits & INTERPRETED):
            self.poll_libraries(frame, step.offset)
        return 0

    cdef int poll_libraries(self, frame, int offset) except -1:
        """The flags of the library code that an instruction runs are gone by the time it ends."""
        cdef bint were_polled = self.polls_libraries()
        self.lingering = LINGERING_EVENTS
        if not were_polled:
            hooks.poll_again(frame)
        wait(frame, NEXT, offset)
        return 0

    cdef bint is_of_interest(self, Instruction *instruction, list operands, int traits) except -1:
        """Whether it could make a bad value that no sensor announces, or use a followed one."""
        if operands is None or instruction.role == CALL:
            return instruction.role == CALL
        if instruction.role == STORE:
            target = operands[1]
            return not (is_plain_container(target) or instruction.names_attribute) or (
                search.is_data(target)
            )
        if instruction.role == FETCH:
            if instruction.names_attribute and not search.is_data(operands[0]):
                return False
            return not (is_plain_container(operands[0]) or search.has_no_numbers(operands[0]))
        if instruction.role == FORMAT:
            return not search.has_no_numbers(operands[0])
        if instruction.role == OPERATOR and instruction.runs == 1:
            instruction.is_glanced_at = any([has_python_operators(each) for each in operands])
        if self.followed and search.holders_among(operands, self.followed):
            return True
        if instruction.role == COMPARISON:
            return False
        if type(operands[0]) is str:
            return True
        if all([search.has_no_numbers(each) or type(each) is list for each in operands]):
            return False
        is_plain = instruction.is_basic and all([has_plain_elements(each) for each in operands])
        return self.is_blind or not is_plain

    cdef bint hides_flags(self, Instruction *instruction, list operands, int traits) except -1:
        if not operands or traits & INTERPRETED:
            return False
        kind = type(operands[0])
        # An object that is called, such as a model, has inputs of its own that are not seen here.
        if self.threaded_type is not None and (
            instruction.role == OPERATOR or kind is BuiltinFunctionType or kind is METHOD_DESCRIPTOR
        ):
            for operand in operands:
                if PyType_IsSubtype(<type>type(operand), <type>self.threaded_type):
                    return True
        return traits & HIDES_FLAGS or instruction.occasions & BEFORE_MATMUL

    cdef int look_before(self, Step step, Instruction *instruction) except -1:
        """Note what the operands hold, if the instruction may write into them."""
        cdef list operands = step.operands
        if instruction.role == STORE:
            if not has_plain_elements(operands[0]) and search.is_data(operands[0]):
                step.before = Before(operands[1:2], search.IN_LISTS)
        elif step.traits & (FOREIGN | UPDATES):
            if step.is_checked or step.is_unflagged or instruction.clean_looks < FIRST_LOOKS:
                step.before = Before(operands, search.OUTSIDE_OBJECTS)
                instruction.clean_looks += not step.before.bits
        elif step.traits & IN_PLACE or instruction.is_augmented:
            # A library has no bad values to pass on in place until the program has had one.
            if step.is_checked or step.map.owner == USER or self.has_followed:
                step.before = Before(operands, search.OUTSIDE_OBJECTS)
        elif step.is_checked and step.traits & INTERPRETED and not step.traits & ONLY_READS:
            first = operands[0].__self__ if type(operands[0]) is MethodType else None
            if first is None and len(operands) > instruction.argument + 1:
                first = operands[1]
            if first is not None and not search.is_data(first):
                step.before = Before((first,), search.OUTSIDE_OBJECTS)
        return 0

    cdef bint uses_followed(self, Step step) except -1:
        """Whether an instruction that is checked was given a value that has an origin."""
        if not (step.is_checked and step.operands and self.followed):
            return False
        saved = _fenv.pause()
        try:
            return bool(search.holders_among(step.operands, self.followed))
        finally:
            _fenv.resume(saved)

    cdef bint needs_rule(self, Step step, result) except -1:
        """Whether an instruction that has run has met a bad value."""
        cdef Instruction *instruction = step.map.at(step.offset)
        cdef Py_ssize_t work = search.work()
        cdef list operands = step.operands
        cdef bint is_met
        saved = _fenv.pause()
        try:
            if step.is_unflagged:
                is_met = result is NO_RESULT or holds(result, NAN | INF)
            else:
                is_met = result is not NO_RESULT and search.looks_bad(result, self.followed)
            if step.is_checked and not is_met:
                is_met = operands is None and step.traits & SHOWS
            if step.is_checked and operands and not is_met:
                if self.uses_followed(step):
                    is_met = True
                elif step.traits & SHOWS or instruction.role == FORMAT or type(result) is str:
                    is_met = any([is_bad(each) for each in operands])
                elif instruction.role == STORE or step.traits & IN_PLACE:
                    is_met = any([is_bad(each) for each in operands if not search.is_data(each)])
                    is_met = is_met or is_bad(operands[0])
            if operands and not is_met and step.before is not None:
                if step.is_checked or step.is_unflagged:
                    is_met = search.looks_bad(step.before.operands, None)
        finally:
            _fenv.resume(saved)
        self.charge(instruction, search.work() - work + RULE_WORK * is_met)
        return is_met

    cdef Step glance(self, frame, CodeMap mapped, Instruction *reached):
        """A step for the instruction before, which had none, if its result is bad."""
        cdef Instruction *instruction = &mapped.units[reached.previous]
        if instruction.iterates:
            if not (instruction.looks > 0 or self.is_unlimited or self.following > 0):
                return None
            instruction.runs = min(instruction.runs + 1, 2)
            self.charge(instruction, WORK_PER_LOOK)
        elif not (instruction.is_glanced_at or (instruction.role == CALL and not instruction.runs)):
            # The flags of a library's code are lost unless that is polled too.
            is_polled = flags.polled and instruction.polls > 0 and not instruction.looks
            if not (is_polled and instruction.traits & (INTERPRETED | TRANSPARENT) == INTERPRETED):
                return None
        if not self.glances_at(instruction, top_of_stack(frame, reached)):
            return None
        step = make_step(frame, mapped, NEXT, 2 * instruction.head)
        step.is_checked, step.is_hot = True, flags.polled != 0
        if instruction.iterates and fp_frame_slot(<PyFrameObject *>frame, instruction.base):
            step.operands = [<object>fp_frame_slot(<PyFrameObject *>frame, instruction.base)]
        return step

    cdef bint glances_at(self, Instruction *instruction, result) except -1:
        """Whether a result is bad."""
        if result is NO_RESULT or search.has_no_numbers(result):
            return False
        cdef Py_ssize_t work = search.work()
        saved = _fenv.pause()
        try:
            is_met = search.looks_bad(result, self.followed)
        finally:
            _fenv.resume(saved)
        work = search.work() - work
        self.charge(instruction, work + RULE_WORK * is_met)
        # A place that gives bad values, or wide objects, has been looked at enough.
        instruction.clean_looks += is_met or work > 8 * WORK_PER_LOOK
        instruction.is_glanced_at &= instruction.clean_looks < FIRST_LOOKS
        return is_met

    cdef bint count_poll(self, frame, CodeMap mapped, Instruction *reached) except -1:
        """Whether the flags that are raised now are those of the instruction before."""
        if reached.previous < 0 or not reached.occasions & AFTER_ARITHMETIC:
            return False
        cdef Instruction *instruction = &mapped.units[reached.previous]
        cdef Array result
        if mapped.owner != USER or self.is_unlimited or self.is_everywhere or self.stops_at_once:
            return True
        if mapped.renewals != self.renewals:
            refill(mapped)
        if instruction.polls <= 0:
            return self.following > 0
        instruction.polls -= 1
        if not instruction.polls and instruction.pushes:
            saved = _fenv.pause()
            try:
                result = search.view(top_of_stack(frame, reached))
            finally:
                _fenv.resume(saved)
            instruction.polls = FIRST_POLLS if result is not None and result.size >= LARGE else 0
        if not (instruction.polls or mapped.has_hot_code):
            mapped.has_hot_code = True
            self.hot.append(weakref.ref(<object>mapped.code))
        return True


checks = Checks()
checks.hot = []


def connect(traits_of, dict followed, release):
    """`followed` has the values with an origin by id; `release(values)` lets go of some."""
    checks.traits_of, checks.followed, checks.release = traits_of, followed, release


def configure(
    bint is_on, int polled_flags, bint is_everywhere, bint is_unlimited, bint stops_at_once
):
    """Choose what the hooks do when no trap has woken them."""
    cdef bint is_wider = (
        polled_flags and not flags.polled
        or is_everywhere > checks.is_everywhere
        or is_unlimited > checks.is_unlimited
    )
    checks.is_on, flags.polled, checks.stops_at_once = is_on, polled_flags, stops_at_once
    checks.is_everywhere, checks.is_unlimited = is_everywhere, is_unlimited or checks.is_blind
    checks.following = checks.lingering = 0
    checks.has_followed &= is_on
    search.forget_webs()
    if is_wider:
        hooks.forget_code()
    hooks.set_polling(is_on)
    if polled_flags:
        renew_polls()
    if is_wider:
        hooks.poll_again(program_frame())


def renew_polls():
    """Give the flags backend a new budget, as for the next block or test."""
    checks.renewals += 1
    search.forget_webs()
    while checks.hot:
        code = checks.hot.pop()()
        if code is not None:
            poll_anew(code_map(code))


cdef int poll_anew(CodeMap mapped) except -1:
    refill(mapped)
    return hooks.poll_anew(mapped)


cdef void refill(CodeMap mapped) noexcept:
    cdef int unit
    for unit in range(mapped.size):
        mapped.units[unit].polls = FIRST_POLLS if mapped.units[unit].computes else 0
        mapped.units[unit].clean_looks *= not mapped.units[unit].follows_loop
    mapped.has_hot_code, mapped.renewals = False, checks.renewals


def set_blind():
    checks.is_blind = True


def set_threaded_type(kind):
    """Name the type of array on which any operation may run in other threads, or None."""
    checks.threaded_type = kind


def follow(frame, bint may_be_mask):
    """Check hot code too for a while, from this frame on: a value has to be followed."""
    cdef bint was_following = checks.following > 0
    checks.following, checks.since_origin = FOLLOWING_LOOKS, 0
    checks.has_followed |= not may_be_mask
    if not was_following and checks.is_on:
        hooks.poll_again(frame)


cdef int holds(value, int bits) except -1:
    if type(value) is float or type(value) is bool or value is None:
        return search.holds(value, bits)
    saved = _fenv.pause()
    try:
        return search.holds(value, bits, search.OUTSIDE_OBJECTS)
    finally:
        _fenv.resume(saved)


cdef bint is_bad(value) except -1:
    """Unlike a result, an operand counts when it is a constant."""
    if isinstance(value, float):
        return search.holds(value, NAN | INF)
    return not callable(value) and search.looks_bad(value, None)


cdef int spare_temporaries(list operands, CodeMap mapped, Instruction *instruction) except -1:
    """pandas tells a chained assignment by the reference count of a temporary."""
    cdef bint is_store = instruction.role == STORE
    cdef Py_ssize_t index = 1 if is_store or len(operands) > 1 else 0
    if type(operands[0]) is MethodType and not is_store:
        operands[:1], index = (operands[0].__func__, operands[0].__self__), 1
    cdef Instruction *maker = mapped.maker(instruction, instruction.base + is_store)
    if maker.is_borrowed:
        return 0
    # The stack has one reference, the list another, and this the third. An item may be cached too.
    cdef int most = 3 + (maker.role == FETCH and not maker.names_attribute)
    value = operands[index]
    if Py_REFCNT(value) <= most and search.is_data(value) and not has_plain_elements(value):
        operands[index] = None
    return 0


cdef bint has_python_operators(value) except -1:
    """As a table has, whose arithmetic is slow beside a look."""
    return search.is_data(value) and type(getattr(type(value), "__add__", None)) is FunctionType


cdef inline bint is_plain_container(value) noexcept:
    return type(value) is list or type(value) is tuple or isinstance(value, dict)


cdef bint has_plain_elements(value) except -1:
    """Whether basic arithmetic on it stores no constant and uses no x87, so that sensors see it."""
    if type(value) is float or type(value) is int:
        return True
    if fields_of(value):
        return fields_of(value).dtype.number <= FLOAT64
    return not strcmp(Py_TYPE(value).tp_name, "numpy.float64")


cdef bint are_finite_numbers(frame, Instruction *instruction) except -1:
    cdef PyObject *operand
    cdef int slot
    for slot in range(instruction.base, instruction.depth):
        operand = fp_frame_slot(<PyFrameObject *>frame, slot) if slot >= 0 else NULL
        if not operand or not (type(<object>operand) is float or type(<object>operand) is int):
            return False
        if type(<object>operand) is float and search.holds(<object>operand, NAN | INF):
            return False
    return True
