"""The steps that several series have between them."""

from collections.abc import Sequence

import numpy as np

from nbmonitor.records import Ints


def all_steps(ascending: Sequence[Ints]) -> Ints:
    """Each step once, in order. `np.unique` hashes, which takes seconds for a million steps."""
    longest = max(ascending, key=len)
    others = [steps for steps in ascending if not np.array_equal(steps, longest)]
    # The stable sort merges runs that are already in order.
    steps = np.sort(np.concatenate([longest, *others]), kind="stable")
    is_first = np.ones(len(steps), bool)
    is_first[1:] = steps[1:] != steps[:-1]
    return steps[is_first]
