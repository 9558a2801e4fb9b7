"""Runs a random program on a random mesh, with random shardings of its arguments, results and other values."""

import contextvars
import math
import zlib
from contextlib import contextmanager
from unittest import mock

import numpy as np
from emulation import emulated_gpus
from simulator import simulate

import fjax
from fjax.backends.cluster.topology import topology
from fjax.compiler.passes.messages import join_messages
from fjax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from hunt import programs
from hunt.steps import back, placed, step, wide

SIZES = (1, 2, 2, 3, 4, 4, 4, 5, 5, 6, 6, 7, 8, 8, 8, 9, 12, 12, 13, 16, 24, 35)
MESHES = [(2,), (2,), (3,), (4,), (2, 2), (2, 2), (2, 2), (1, 2), (2, 3), (3, 2), (4, 2), (2, 1, 2), (2, 2, 2)]

_mesh = contextvars.ContextVar("mesh", default=None)  # There is none for the expected values.


def random_sharding(mesh, shape, *seed, is_open=False):
    """One that `is_open` may leave axes to the partitioner, and need not divide the others."""
    rng, entries = np.random.default_rng([*seed, *shape]), [() for _ in shape]
    is_even = not is_open or rng.random() < 0.3
    for name in map(str, rng.permutation(mesh.axis_names)):
        parts = lambda axis: math.prod(mesh.shape[each] for each in (*entries[axis], name))  # noqa: B023
        fitting = [axis for axis, size in enumerate(shape) if not is_even or size % parts(axis) == 0]
        if fitting and rng.random() < 0.8:
            entries[rng.choice(fitting)] += (name,)
    unsplit = lambda: PartitionSpec.UNCONSTRAINED if is_open and rng.random() < 0.3 else None
    return NamedSharding(mesh, PartitionSpec(*(entry or unsplit() for entry in entries)))


@step(rank=1, weight=0, is_linear=True)
def constrained(b, x, axis):
    seed = b.between(0, 2**31)
    sharding = lambda x: random_sharding(_mesh.get(), x.shape, seed, is_open=True)
    constrain = lambda m, x: m.jit(lambda y: m.lax.with_sharding_constraint(y, sharding(y)))(x)
    return [lambda m, x: constrain(m, x) if _mesh.get() else x]


@step("iuf", rank=1, weight=0, is_linear=True)
def manual(b, x, axis):
    """A `shard_map` whose collectives amount to a function of the whole array, with that axis split along "x"."""
    spec, is_partly = PartitionSpec(*[None] * axis, "x"), b.chance(0.5)
    ring = lambda lax: [(n, (n + 1) % lax.axis_size("x")) for n in range(lax.axis_size("x"))]
    gathered = lambda lax, y: lax.all_gather(y, "x", axis=axis, tiled=True)
    own = lambda lax, y, size: lax.dynamic_slice_in_dim(y, lax.axis_index("x") * size, size, axis)

    def rolled(lax, y):
        edge = lax.ppermute(lax.slice_in_dim(y, y.shape[axis] - 1, None, axis=axis), "x", ring(lax))
        return lax.concatenate([edge, lax.slice_in_dim(y, 0, -1, axis=axis)], axis)

    whole, block = b.pick(
        [
            (lambda m, y: m.numpy.roll(y, 1, axis), rolled),
            (
                lambda m, y: m.numpy.flip(y, axis),
                lambda lax, y: own(lax, lax.rev(gathered(lax, y), [axis]), y.shape[axis]),
            ),
            (
                lambda m, y: y + y.sum(axis, y.dtype, keepdims=True),
                lambda lax, y: y + lax.psum(y.sum(axis, y.dtype, keepdims=True), "x"),
            ),
        ]
    )

    def function(m, x):
        if not (mesh := _mesh.get()) or x.shape[axis] % mesh.shape["x"]:
            return back(m, whole(m, wide(x)), x)
        names = {"x"} if is_partly else set(mesh.axis_names)
        mapped = m.shard_map(lambda y: block(m.lax, y), mesh=mesh, in_specs=spec, out_specs=spec, axis_names=names)
        return back(m, mapped(wide(x)), x)

    return [function]


class Builder(programs.Builder):
    """Its arrays are small, and most of their sizes can be divided."""

    def __init__(self, seed, x64, is_dynamic, makers, depth=0):
        makers = [each for each in makers if each is not placed]  # One device does not go with a mesh.
        extra = [constrained] * (len(makers) // 7) + [manual] * (len(makers) // 50)
        super().__init__(seed, x64, False, makers + extra, depth)
        self.largest = self.pick([60, 600, 600, 3000])

    def size(self, most=129):
        return self.pick([n for n in SIZES if n <= most])


def generate(seed):
    return programs.build(Builder(seed, seed % 3 == 0, False, programs.STEPS), seed, x64=seed % 3 == 0)


def _joined(x):
    """The whole array, from the shards of all processes. Those that are copies must be equal."""
    shards = [(shard.index, np.asarray(shard.data)) for shard in x.addressable_shards]
    if fjax.process_count() > 1:
        from fjax.backends.cluster import mpi

        shards = [shard for each in mpi.gather_objects(shards, "compares") for shard in each]
    whole = np.zeros(x.shape, x.dtype)
    for index, data in shards:
        whole[index] = data
    for index, data in shards:
        assert ((whole[index] == data) | (data != data)).all(), f"the copies of {index} differ, under {x.sharding}"
    return whole


def on_mesh(program, devices, shapes, is_eager=False):
    """A sharding depends on its array, and not on the position of that, so it lasts through shrinking."""
    rng = np.random.default_rng([program.seed, 1])
    shape = shapes[rng.integers(len(shapes))]
    order = (rng.permutation if rng.random() < 0.4 else np.arange)(math.prod(shape))
    grid = np.array([devices[number] for number in order]).reshape(shape)
    mesh = Mesh(grid, tuple("xyz"[: len(shape)]), axis_types=(AxisType.Auto,) * len(shape))
    place = lambda x: fjax.device_put(x, random_sharding(mesh, x.shape, program.seed, zlib.crc32(x.tobytes())))

    def function(*arguments):
        results = program(fjax, *arguments)
        fix = lambda x: fjax.lax.with_sharding_constraint(x, random_sharding(mesh, x.shape, program.seed))
        return list(map(fix, results)) if program.seed % 2 else results

    context = contextvars.copy_context()
    context.run(_mesh.set, mesh)
    return list(map(_joined, context.run(function if is_eager else fjax.jit(function), *map(place, program.arguments))))


@contextmanager
def _cpu_devices(count):
    before = fjax.config.jax_num_cpu_devices
    fjax.config.update("jax_num_cpu_devices", count)
    try:
        yield fjax.devices("cpu")
    finally:
        fjax.config.update("jax_num_cpu_devices", before)


def simulated(program):
    bucketed = lambda own, arguments: simulate(join_messages(own), arguments)
    with _cpu_devices(8) as devices, mock.patch.object(topology, "simulator", bucketed):
        return on_mesh(program, devices, MESHES, is_eager=program.seed % 11 == 10)


def _filling(count):
    return [(count,), *((n, count // n) for n in range(1, count) if count % n == 0), *[(2, 2, 2)] * (count == 8)]


def in_a_job(program):
    """Compiled, on the ranks that a launcher has started. For one seed in three, each has two devices."""
    fjax.distributed.initialize()
    with _cpu_devices(1 + (program.seed % 3 == 1)) as devices:
        return on_mesh(program, devices, _filling(len(devices)))


def on_emulated_gpus(program):
    with emulated_gpus(4):
        return on_mesh(program, fjax.devices("gpu"), [(2,), (3,), (4,), (2, 2), (2, 2)])


WAYS = {"simulated": simulated, "job": in_a_job, "gpus": on_emulated_gpus}
