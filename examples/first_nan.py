"""A NaN shows up in the last line, and was born two functions earlier.

Run it with: python examples/first_nan.py
"""

import numpy as np

import fptrap


def to_shares(counts):
    return counts / counts.sum(axis=1, keepdims=True)


def concentration(shares):
    return (shares**2).sum(axis=1).mean()


visits = np.array([[4.0, 1.0, 3.0], [2.0, 2.0, 9.0], [5.0, 1.0, 1.0], [0.0, 0.0, 0.0]])

with fptrap.enabled(on_fault="record") as watch:
    print("concentration:", concentration(to_shares(visits)))

watch.report()
