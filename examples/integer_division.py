"""Without fptrap this ends in "Floating point exception (core dumped)" on x86-64.

Run it with: python examples/integer_division.py
"""

import ctypes

import fptrap

try:
    with fptrap.enabled():
        ctypes.CDLL(None).div(7, 0)
except ZeroDivisionError as error:
    print("caught:", error)
