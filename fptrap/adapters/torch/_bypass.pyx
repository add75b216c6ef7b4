"""Lets the most common guarded ops pass by their guards, if their input is sure to do no harm.

A guard costs several times as much as a small op. Autograd hands each op on through the PLT, with
the dispatch keys that are left; the stand-ins here take the guard's key out of those. Whatever they
are unsure of, or do not get to see, meets its guard as before.

Numbers are compared by their upper 32 bits, since comparing a NaN would trap.
"""

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t, uintptr_t

from fptrap cimport _fenv


cdef extern from *:
    """
    /* An op takes at most seven words. One that returns a new tensor gets its address first. */
    typedef uintptr_t (*fp_op)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t,
                               uintptr_t);
    static void *fp_originals[32];
    static void fp_choose_keys(int, uintptr_t *);
    #define FP_STAND_IN(n) \\
        static uintptr_t fp_stand_in_##n(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, \\
                                         uintptr_t e, uintptr_t f, uintptr_t g) { \\
            uintptr_t w[] = {a, b, c, d, e, f, g}; \\
            fp_choose_keys(0##n, w); \\
            return ((fp_op)fp_originals[0##n])(w[0], w[1], c, d, e, f, g); \\
        }
    #define FP_ADDRESS(n) (void *)fp_stand_in_##n,
    #define FP_EIGHT(F, n) F(n##0) F(n##1) F(n##2) F(n##3) F(n##4) F(n##5) F(n##6) F(n##7)
    #define FP_EACH(F) FP_EIGHT(F, 0) FP_EIGHT(F, 1) FP_EIGHT(F, 2) FP_EIGHT(F, 3)
    FP_EACH(FP_STAND_IN)
    static void *const fp_stand_ins[] = {FP_EACH(FP_ADDRESS)};
    """
    void *originals "fp_originals"[32]
    void *stand_ins "fp_stand_ins"[32]


cdef enum:
    # Beyond any exponent of a finite number: a magnitude of 0, and of Inf.
    ZERO = -2000
    INFINITE = 2000
    # Those of c10::Scalar.
    HAS_DOUBLE = 0
    HAS_INTEGER = 1

cdef enum Form:
    NEW, IN_PLACE

cdef enum Kind:
    UNARY, POWER, LOSS

# The magnitudes from 2 ** lowest up to just below 2 ** highest; none if these are the same.
cdef struct Range:
    int lowest, highest

cdef struct Rule:
    Kind kind
    Form form
    Range positive, negative

cdef struct Scalar:
    int32_t tag
    int64_t padding
    int64_t bits

# Functions of torch's stable C interface. They return 0 on success.
ctypedef int32_t (*Getter)(uintptr_t tensor, void *answer) noexcept nogil

cdef struct Torch:
    Getter data, dtype, axes, sizes, strides
    int32_t float32, float64, int64
    # The guards' key, and the others that a plain tensor on the CPU may have left.
    uint64_t guard_key, plain_keys

cdef Torch torch
cdef Rule rules[32]
cdef bint on = False
cdef Scalar last_exponent

NOTHING, MODEST, SIZEABLE = (0, 0), (ZERO, 6), (-60, 60)
#: By op: the positive and the negative inputs for which its result is finite in float32.
HARMLESS = {
    **dict.fromkeys(("exp", "exp2", "expm1"), (MODEST, (ZERO, INFINITE))),
    **dict.fromkeys(("log", "log2", "log10", "rsqrt", "lgamma"), ((-120, 100), NOTHING)),
    **dict.fromkeys(("sin", "cos"), ((ZERO, 100), (ZERO, 100))),
    "log1p": ((ZERO, 100), (ZERO, 0)),
    "sqrt": ((ZERO, 100), NOTHING),
    "reciprocal": (SIZEABLE, SIZEABLE),
}


cdef inline uint32_t bound(int exponent, bint is_double) noexcept nogil:
    cdef int bias = 1023 if is_double else 127, shift = 20 if is_double else 23
    if exponent == INFINITE:  # Of a double's NaNs, those that have a payload only below pass too.
        return (<uint32_t>(2 * bias + 1) << shift) + 1
    return 0 if exponent == ZERO else <uint32_t>(bias + exponent) << shift


cdef bint all_within(
    const uint32_t *words, int64_t count, bint is_double, Range positive, Range negative
) noexcept nogil:
    cdef uint32_t start = bound(positive.lowest, is_double), outside = 0, word
    cdef uint32_t width = bound(positive.highest, is_double) - start
    cdef uint32_t other_start = bound(negative.lowest, is_double)
    cdef uint32_t other_width = bound(negative.highest, is_double) - other_start
    cdef int64_t index
    other_start |= <uint32_t>1 << 31
    for index in range(count):
        word = words[2 * index + 1] if is_double else words[index]
        outside |= (word - start >= width) & (word - other_start >= other_width)
    return not outside


cdef int64_t reach_of(uintptr_t tensor) noexcept nogil:
    """How many elements lie from its first to its last; 0 if it is empty, or mostly gaps."""
    cdef int64_t axes, axis, reach = 1, size = 1
    cdef int64_t *sizes
    cdef int64_t *strides
    if torch.axes(tensor, &axes) or torch.sizes(tensor, &sizes) or torch.strides(tensor, &strides):
        return 0
    for axis in range(axes):
        size *= sizes[axis]
        reach += (sizes[axis] - 1) * strides[axis]
    return reach if size and reach <= 4 * size else 0


cdef bint limit_base(const Scalar *exponent, Range *positive, Range *negative) noexcept nogil:
    cdef int64_t bits = exponent.bits
    cdef int scale = 0
    cdef bint is_whole = True
    if exponent.tag == HAS_INTEGER and -64 < bits < 64:
        while max(bits, -bits) >> scale:
            scale += 1
    elif exponent.tag == HAS_DOUBLE and (bits >> 52 & 0x7FF) < 1023 + 6:
        scale = max((bits >> 52 & 0x7FF) - 1022, 0)
        is_whole = scale and not <uint64_t>bits << (11 + scale)
    else:
        return False
    # The exponent's magnitude is below 2 ** scale.
    positive[0] = Range(-(126 >> scale) if bits < 0 else ZERO, 126 >> scale)
    negative[0] = positive[0] if is_whole else Range(0, 0)
    return True


cdef bint counts_first_target(uintptr_t targets, const int64_t *ignored) noexcept nogil:
    """Then a mean loss is no 0 / 0 for want of targets. The rest of its arithmetic traps."""
    cdef const int64_t *first = NULL
    cdef int32_t dtype
    if torch.dtype(targets, &dtype) or dtype != torch.int64 or not reach_of(targets):
        return False
    return not torch.data(targets, &first) and first and first[0] != ignored[0]


cdef bint is_harmless(Rule rule, const uintptr_t *arguments) noexcept nogil:
    global last_exponent
    cdef const uint32_t *words = NULL
    cdef uintptr_t tensor = arguments[0]
    cdef int32_t dtype
    if torch.dtype(tensor, &dtype) or not (dtype == torch.float32 or dtype == torch.float64):
        return False
    if rule.kind == LOSS:
        return counts_first_target(arguments[1], <const int64_t *>arguments[4])
    if rule.kind == POWER:
        last_exponent = (<const Scalar *>arguments[1])[0]
        if not limit_base(<const Scalar *>arguments[1], &rule.positive, &rule.negative):
            return False
    cdef int64_t reach = reach_of(tensor)
    if not reach or torch.data(tensor, &words) or not words:
        return False
    return all_within(words, reach, dtype == torch.float64, rule.positive, rule.negative)


cdef void choose_keys "fp_choose_keys"(int number, uintptr_t *words) noexcept nogil:
    cdef uintptr_t *keys = words + (rules[number].form == NEW)
    if on and keys[0] & torch.guard_key and not keys[0] & ~(torch.guard_key | torch.plain_keys):
        if is_harmless(rules[number], keys + 1):
            keys[0] &= ~torch.guard_key


def _symbols():
    """For each op: the mangled name of its `redispatch`, and its rule."""
    def symbol(name, arguments):
        return f"_ZN2at4_ops{len(name)}{name}10redispatchEN3c1014DispatchKeySetE{arguments}"

    for name, ranges in HARMLESS.items():
        yield symbol(name, "RKNS_6TensorE"), UNARY, NEW, *ranges
        yield symbol(f"{name}_", "RNS_6TensorE"), UNARY, IN_PLACE, *ranges
    yield symbol("pow_Tensor_Scalar", "RKNS_6TensorERKNS2_6ScalarE"), POWER, NEW, NOTHING, NOTHING
    yield symbol("pow__Scalar", "RNS_6TensorERKNS2_6ScalarE"), POWER, IN_PLACE, NOTHING, NOTHING
    loss = symbol("nll_loss_forward", "RKNS_6TensorES6_RKSt8optionalIS4_ElNS2_6SymIntE")
    yield loss, LOSS, NEW, NOTHING, NOTHING


def connect(getters, dtypes, keys):
    """This takes effect where traps do. The arguments are the fields of `Torch`, in order."""
    torch.data, torch.dtype, torch.axes, torch.sizes, torch.strides = (
        <Getter><uintptr_t>getters[0], <Getter><uintptr_t>getters[1], <Getter><uintptr_t>getters[2],
        <Getter><uintptr_t>getters[3], <Getter><uintptr_t>getters[4],
    )
    torch.float32, torch.float64, torch.int64 = dtypes
    torch.guard_key, torch.plain_keys = keys
    for number, (symbol, kind, form, positive, negative) in enumerate(_symbols()):
        rules[number] = Rule(
            kind, form, Range(positive[0], positive[1]), Range(negative[0], negative[1])
        )
        _fenv.redirect_within(
            b"/libtorch_cpu.so", symbol.encode(), stand_ins[number], &originals[<int>number]
        )


def switch(bint wanted):
    global on
    on = wanted


def exponent_seen():
    """The tag and the bits of the last exponent, by which to test that they are read rightly."""
    return last_exponent.tag, last_exponent.bits
