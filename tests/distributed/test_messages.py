"""Messages within groups of ranks, on every transport."""

import re
from unittest import mock

import numpy as np
import pytest
from emulation import as_default, emulated_gpus
from launching import succeeds
from simulator import messages_of, on_ranks, simulate

import fjax
from fjax.compiler.errors import DistributedError
from fjax.compiler.ir import ArrayType
from fjax.compiler.passes import optimize
from fjax.compiler.primitives import ranks
from fjax.compiler.tracing import trace_closed

ROWS, COLUMNS = ((0, 1), (2, 3)), ((2, 0), (1, 3))
GROUPS = [(), ROWS, COLUMNS, ((3, 1, 0, 2),), ((0,), (1,), (2,), (3,))]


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


def test_a_reduce_scatter_and_a_gather_are_each_others_transposes():
    weights = np.arange(4 * 2 * 3, dtype="float32").reshape(4, 2, 3)
    score = lambda x, w: (ranks.gather(ranks.sum_scatter(x, 4, COLUMNS), 4, COLUMNS) * w).sum()
    gradient = fjax.jit(fjax.vmap(fjax.grad(score), (0, None)), backend="reference")
    found = on_ranks(4, lambda rank: gradient(np.ones((5, 2, 3), "float32"), weights[rank]))
    for rank, result in enumerate(found):
        np.testing.assert_array_equal(result, [weights[rank] + weights[(rank + 2) % 4]] * 5)


def test_a_bucket_waits_past_messages_that_do_not_need_it():
    def backward(x):
        gradients = []
        for layer in range(3):
            x = ranks.reduce("add", ranks.gather(x * 2, 4, ROWS)[0], 4, ROWS)
            gradients.append(ranks.reduce("add", x + layer, 4, COLUMNS) + 1)
        return gradients

    program = trace_closed(backward, [ArrayType((3,), np.dtype("float32"))])
    optimized = optimize(program)
    sent = [(message.name, type.size) for message, type in messages_of(optimized)]
    assert sent == [("rank_gather", 3), ("rank_reduce", 3)] * 3 + [("rank_reduce", 9)]
    arguments = [[np.float32([1, 2, 3]) + rank] for rank in range(4)]
    np.testing.assert_array_equal(simulate(optimized, arguments), simulate(program, arguments))


def test_a_printed_message_has_its_groups_its_size_and_its_line():
    text = fjax.jit(lambda x: ranks.gather(x, 4, ROWS)).lower(np.ones((8, 100), "float32")).as_text()
    assert re.search(r"rank_gather\[.*groups=\(\(0, 1\), \(2, 3\)\)\]\(%0\)  # 3,200 bytes, test_messages.py:\d+", text)


def all_groupings(dtypes):
    """Cases, and a function of their operands that sends every message for each."""
    cases = [(groups, dtype) for groups in GROUPS for dtype in dtypes]
    return cases, lambda *operands: [every_message(x, groups) for x, (groups, _) in zip(operands, cases)]


def check_profile(platform):
    mesh = fjax.make_mesh((4,), ("x",), axis_types=(fjax.sharding.AxisType.Auto,), devices=fjax.devices(platform))
    x = fjax.device_put(np.ones((4, 6), "float32"), fjax.NamedSharding(mesh, fjax.P("x")))
    total = fjax.jit(lambda x: x.sum(0))
    with fjax.profiler.profile(quiet=True) as recorded:
        for _ in range(2):
            np.testing.assert_array_equal(total(x), [4] * 6)
    (row,) = [row for row in recorded.kernels if row.kind.startswith("rank_reduce")]
    assert (row.kind, row.runs, row.platform) == ("rank_reduce f32[6]", 2, platform)
    assert row.lines == (f"test_messages.py:{total.__wrapped__.__code__.co_firstlineno}",)


def send_in_a_job():
    from fjax.backends.cluster import mpi

    def check(dtypes, backend):
        cases, send = all_groupings(dtypes)
        for results, case in zip(fjax.jit(send, backend=backend)(*(operand(mpi.rank, *x) for x in cases)), cases):
            check_every_message(results, mpi.rank, *case)

    check(["int32", "complex64"], "cpu")
    check(["float16"], "reference")
    with mock.patch.multiple(mpi, MOST_BYTES=30, PIECE_BYTES=24):
        check(["uint32"], "cpu")
        shifted = fjax.jit(ranks.RankSend(4, ((0, 1), (1, 3))))(np.arange(9) + mpi.rank)
        np.testing.assert_array_equal(shifted, [0, np.arange(9), 0, np.arange(9) + 1][mpi.rank])
    check_profile("cpu")
    with pytest.raises(DistributedError, match=r"rank 0, 1, 2 sums .* within \[\[0, 1\].*\s+rank 3 .* \[\[0, 2\]"):
        fjax.jit(lambda x: ranks.reduce("add", x, 4, COLUMNS if mpi.rank == 3 else ROWS))(1.0)


def test_mpi_carries_messages_of_any_size_within_groups():
    succeeds(4, send_in_a_job)


def send_between_gpus():
    check_profile("gpu")
    cases, send = all_groupings(["int32"])
    own = range(4)[fjax.process_index() * (share := 4 // fjax.process_count()) :][:share]
    operands = [np.stack([operand(rank, *case) for rank in own]) for case in cases]
    for results, case in zip(fjax.pmap(send, backend="cuda")(*operands), cases):
        for place, rank in enumerate(own):
            check_every_message([np.asarray(x)[place] for x in results], rank, *case)


def test_nccl_carries_messages_within_groups():
    with emulated_gpus(4), as_default():
        send_between_gpus()


def send_between_gpus_of_a_job():
    with emulated_gpus(4), as_default():
        send_between_gpus()


@pytest.mark.slow
def test_nccl_carries_messages_within_groups_of_several_processes():
    succeeds(2, send_between_gpus_of_a_job)
