"""A program that knows nothing of fptrap. Only one of its three softmaxes is reported.

Run it with: python -m fptrap examples/unchanged_script.py
"""

import numpy as np

logits = np.array([3.0, 120.0, 7.0], dtype=np.float32)

shifted = np.exp(logits - logits.max())
print("shifted:", shifted / shifted.sum())

with np.errstate(over="ignore"):
    clipped = np.minimum(np.exp(logits), 1e30)
print("clipped:", clipped / clipped.sum())

naive = np.exp(logits)
print("naive:", naive / naive.sum())
