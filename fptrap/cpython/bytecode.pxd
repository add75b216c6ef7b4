cimport cython


cpdef enum Role:
    OTHER
    CALL
    OPERATOR
    COMPARISON
    # Pushes an item, an attribute or the next value of an iterator.
    FETCH
    # Writes into its operands, and leaves no result.
    STORE


# Why a hook that polls may want to be called before an instruction.
cdef enum Occasion:
    BEFORE_CALL = 1
    BEFORE_OPERATOR = 2
    BEFORE_MATMUL = 4
    # The instruction before may have done arithmetic.
    AFTER_ARITHMETIC = 8


# One for each two-byte code unit. Prefixes and inline caches have only the first two fields.
cdef struct Instruction:
    int head
    int occasions
    # Where the instruction and its prefixes begin, and where the next one's do (or -1).
    int first
    int next
    # The head of the instruction that falls through to this one, or -1.
    int previous
    int argument
    # The height of the value stack before it runs; -1 if unknown.
    int depth
    int operands
    # The height below its operands.
    int base
    unsigned char opcode
    unsigned char role
    bint pushes
    bint jumps
    # Whether it returns or yields.
    bint leaves
    # Whether it stores into a variable, or unpacks for that.
    bint assigns
    # Whether it is one of + - * / and unary -, which no library leaves to a maths function.
    bint is_basic
    # Whether it is an operator such as /=.
    bint is_augmented
    # Whether it traps so often that it is run muted.
    bint muted
    # For the flags sensor: what was last called here, and whether its flags go unseen.
    void *callee
    int callee_hides_flags
    # How often the operands were searched for a NaN in vain.
    int clean_looks
    # For the hooks: switched off here, and how many idle events to sit out before that.
    bint disabled
    int credit


@cython.final
cdef class CodeMap:
    cdef Instruction *units
    cdef int size
    # The code object, which owns this.
    cdef void *code
    # For the hooks.
    cdef int events, waiters, credit
    cdef bint any_disabled, needs_renewal, names_resize, has_muted
    # For the judge.
    cdef public int origin, origin_version
    cdef readonly bint ours
    cdef readonly dict memo

    cdef int analyse(self, code) except -1
    cdef int decode(self, const unsigned char *raw) except -1
    cdef bint spread_depth(self, int unit, int depth, int most) noexcept
    cdef list operands(self, frame, int offset)

    cdef inline Instruction *unit(self, int offset) noexcept:
        return &self.units[min(max(offset, 0) >> 1, self.size - 1)]

    cdef inline Instruction *at(self, int offset) noexcept:
        return &self.units[self.unit(offset).head]


cpdef CodeMap code_map(code)
cdef CodeMap frame_map(frame)
