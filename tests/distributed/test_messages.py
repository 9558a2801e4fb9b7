"""Messages within groups of ranks, on every transport."""

import numpy as np
import pytest
from simulator import on_ranks

import fjax
from fjax.compiler.errors import DistributedError
from fjax.compiler.primitives import ranks

GROUPS = [(), ((0, 1), (2, 3)), ((2, 0), (1, 3)), ((3, 1, 0, 2),), ((0,), (1,), (2,), (3,))]


def operand(rank, groups, dtype):
    members = len(groups[0]) if groups else 4
    return np.random.default_rng(rank).integers(0, 3, (members, 5)).astype(dtype)


def every_message(x, groups):
    reduced = [ranks.reduce(operation, x, 4, groups) for operation in ("add", "max", "min")]
    return [*reduced, *(send(x, 4, groups) for send in (ranks.gather, ranks.sum_scatter, ranks.exchange))]


def check_every_message(results, rank, groups, dtype):
    group = next((group for group in groups if rank in group), range(4))
    rows = np.stack([operand(member, groups, dtype) for member in group])
    own = rows[:, group.index(rank)]
    expected = [rows.sum(0, dtype), rows.max(0), rows.min(0), rows, own.sum(0, dtype), own]
    for result, value in zip(results, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(result), value, strict=True)


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("dtype", ["float32", "int8", "float16", "complex64"])
def test_simulated_messages_stay_within_their_groups(groups, dtype):
    send = fjax.jit(lambda x: every_message(x, groups), backend="reference")
    on_ranks(4, lambda rank: check_every_message(send(operand(rank, groups, dtype)), rank, groups, dtype))


def test_simulated_ranks_that_disagree_raise():
    total = fjax.jit(lambda x: ranks.reduce("add", x, 2), backend="reference")
    with pytest.raises(DistributedError, match=r"rank 0 sums f32\[1\]\n  rank 1 sums f32\[2\]"):
        on_ranks(2, lambda rank: total(np.ones(rank + 1, "float32")))
    with pytest.raises(DistributedError, match="rank 0 has finished"):
        on_ranks(2, lambda rank: rank and total(np.ones(1, "float32")))
