"""How many processors a cell's microVM gets."""

import math
import os

from stockade.spec.policy.budgets import Budgets

MAX_CPUS = 32


def guest_cpus(budgets: Budgets, most: int) -> int:
    return min(math.ceil(budgets.cpus), len(os.sched_getaffinity(0)), most)
