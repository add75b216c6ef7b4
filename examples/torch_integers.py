"""Integer and boolean ops: valid ones are left alone, and a fatal one becomes an exception."""

import torch

import fptrap

counts = torch.tensor([4, 1, 0, 2])
even = counts % 2 == 0

with fptrap.enabled():
    print("isinf", torch.isinf(counts).tolist())
    print("isnan", torch.isnan(even).tolist())
    print("isfinite", torch.isfinite(counts).tolist())
    print("bitwise_or", torch.bitwise_or(counts, 8).tolist())
    print("|", (even | (counts == 1)).tolist())
    print("//", (counts // 2).tolist())
    print("%", (counts % 3).tolist())
    print("scalar / tensor", (4 / counts[:2]).tolist())

    # True division makes floats, so a zero makes an Inf.
    try:
        weights = 1 / counts
    except fptrap.FloatingPointFault as error:
        print("1 / 0:", error.fault.kind)

    # torch checks for this one by itself.
    try:
        shares = 8 // counts
    except RuntimeError as error:
        print("8 // 0:", repr(error))

    # Without fptrap, this ends the process on x86: "Floating point exception (core dumped)".
    lowest = torch.tensor([torch.iinfo(torch.int32).min], dtype=torch.int32)
    try:
        flipped = torch.div(lowest, torch.tensor([-1], dtype=torch.int32), rounding_mode="trunc")
    except OverflowError as error:
        print("MIN / -1:", error.fault.kind)
