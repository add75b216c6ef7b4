"""The handler's instruction decoder against iced-x86, on real libraries and on random bytes."""

import ctypes
import random
import re
import sysconfig
from pathlib import Path

import pytest
from support import compile_library

pytestmark = pytest.mark.needs_traps
iced = pytest.importorskip("iced_x86")

ROOT = Path(__file__).parents[2]
REGISTER_STEP = 0x1000003000
#: The instructions that can raise invalid, divide by zero or overflow.
CAN_TRAP = re.compile(
    r"i?div|v?(h?add|h?sub|addsub|mul|div|sqrt|min|max|cmp|round|rndscale|scalef|range|reduce|dp"
    r"|getexp|getmant|fixupimm|fn?m(add|sub|addsub|subadd)\d{3})[ps][sdh]|v?u?comis[sdh]"
    r"|v?cvtt?[ps][sdh]2(u?(si|dq|qq|w)|[ps][sdh]x?)"
)
#: Those whose operands a report shows.
SHOWN = re.compile(
    r"i?div|v?(h?add|h?sub|addsub|mul|div|sqrt|min|max|fn?m[a-z]+\d{3})[ps][sd]"
    r"|v?cvt[ps]d2[ps]s|vcvtps2ph"
)
COMPARES = re.compile(r"v?(min|max|cmp|range|u?comi)")
CONVERTS = re.compile(r"v?cvtt?...?2u?(si|dq|qq|w)")
MNEMONICS = {
    number: name.lower()
    for name, number in vars(iced.Mnemonic).items()
    if CAN_TRAP.fullmatch(name.lower())
}


@pytest.fixture(scope="module")
def decode(tmp_path_factory):
    source = Path(__file__).with_name("decoding.c").read_text()
    includes = f"-I{ROOT}", f"-I{sysconfig.get_path('include')}"
    library = ctypes.CDLL(compile_library(tmp_path_factory.mktemp("decoder"), source, *includes))
    return library.decode


def value_of(register):
    if not register:
        return 0
    return REGISTER_STEP * (iced.RegisterExt.number(register) + 1)


def differences(decode, code, known):
    """The fields in which the two decoders differ."""
    name, found = MNEMONICS[known.mnemonic], (ctypes.c_int64 * 9)()
    buffer = ctypes.create_string_buffer(code, 32)
    if not decode(buffer, found):
        return ["not decoded"]
    fields = "size", "reg", "vvvv", "rm", "mask", "address", "bytes", "broadcast", "cause"
    ours = dict(zip(fields, found, strict=True))
    theirs = {"size": known.len, "mask": known.op_mask and iced.RegisterExt.number(known.op_mask)}
    theirs["cause"] = 1 if COMPARES.match(name) else 2 if CONVERTS.match(name) else 0
    operands = [
        each for each in range(known.op_count) if known.op_kind(each) != iced.OpKind.IMMEDIATE8
    ]
    names = {1: ["rm"], 2: ["reg", "rm"], 3: ["reg", "vvvv", "rm"]}[len(operands)]
    if name == "vcvtps2ph":
        names.reverse()
    for index, field in enumerate(names if SHOWN.fullmatch(name) else ()):
        if known.op_kind(index) == iced.OpKind.MEMORY:
            theirs |= {"rm": -1, "broadcast": known.is_broadcast}
            if not known.is_broadcast:
                theirs["bytes"] = iced.MemorySizeExt.size(known.memory_size)
            if ours["address"]:
                ours["address"] %= 2**64
                theirs["address"] = address_of(known, ctypes.addressof(buffer)) % 2**64
        elif name not in ("div", "idiv"):
            theirs[field] = iced.RegisterExt.number(known.op_register(index))
    return [field for field in theirs if ours[field] != theirs[field]]


def address_of(known, start):
    if known.is_ip_rel_memory_operand:
        return known.ip_rel_memory_address - known.ip + start
    indexed = value_of(known.memory_index) * known.memory_index_scale
    return value_of(known.memory_base) + indexed + known.memory_displacement


def compare(decode, pieces):
    """Returns how many different instructions were compared."""
    seen, wrong = set(), {}
    for piece in pieces:
        for known in iced.Decoder(64, piece):
            if known.mnemonic not in MNEMONICS or known.is_string_instruction:
                continue
            if (code := piece[known.ip : known.next_ip]) not in seen:
                seen.add(code)
                if fields := differences(decode, code, known):
                    wrong[MNEMONICS[known.mnemonic], *fields] = f"{known} ({code.hex()})"
    assert not wrong, "\n".join(map(str, sorted(wrong.items())))
    print(f"{len(seen):,} instructions")
    return len(seen)


def test_instructions_of_numpy_openblas_and_libm(decode):
    pytest.importorskip("numpy")
    wanted, pieces = re.compile(r"_multiarray_umath|openblas|/libm\."), []
    for line in Path("/proc/self/maps").read_text().splitlines():
        if wanted.search(line) and " r-xp " in line:
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            pieces.append(ctypes.string_at(start, end - start))
    assert compare(decode, pieces) > 20_000


def test_random_encodings(decode):
    chance = random.Random(1)
    legacy = [b"", b"\x66", b"\xf2", b"\xf3", b"\x66\xf2", b"\x64", b"\x67", b"\x3e"]

    def encoding():
        rex = chance.choice([b"", bytes([chance.randrange(0x40, 0x50)])])
        opcode = chance.choice([b"\x0f", b"\x0f", b"\x0f\x3a", b"\xf6", b"\xf7"])
        vex_map, evex_map = chance.randrange(1, 4), chance.choice([1, 2, 3, 5, 6])
        starts = [
            chance.choice(legacy) + rex + opcode,
            b"\xc5",
            bytes([0xC4, chance.getrandbits(3) << 5 | vex_map]),
            *[bytes([0x62, chance.getrandbits(4) << 4 | evex_map, chance.getrandbits(8) | 4])] * 4,
        ]
        return chance.choice(starts) + chance.randbytes(10)

    assert compare(decode, (encoding() for _ in range(200_000))) > 5_000
