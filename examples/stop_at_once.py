"""In a block, the fault is raised before the next statement can use the bad value.

Run it with: python examples/stop_at_once.py
"""

import numpy as np

import fptrap

weights = np.array([0.5, -0.25])
gradient, curvature = np.array([0.1, 0.2]), np.array([2.0, 0.0])

try:
    with fptrap.enabled(fptrap.FE_DIVBYZERO):
        step = gradient / curvature
        weights -= step
except fptrap.FloatingPointFault as error:
    print(error)

print("the weights are untouched:", weights)
