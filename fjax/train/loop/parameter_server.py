"""Asynchronous training: rank 0 is a parameter server, and the other ranks are workers that push gradients to it.

A gradient's staleness is the number of updates since its worker was sent the parameters. It is bounded, as in stale
synchronous parallel, by when the server sends and in what order it applies, so no gradient is dropped. Evaluating,
saving and ending happen at a barrier: the server starts no more steps than are left until then, so none is in flight.
"""

from collections.abc import Generator, Iterable
from typing import Any

from fjax.backends.cluster.topology import topology
from fjax.train.loop import coordination
from fjax.train.loop.batches import Feed, not_shared, spread
from fjax.train.loop.messages import Channel, without_collectives
from fjax.train.loop.steps import Metrics, to_floats
from fjax.train.loop.synchronous import Trainer

Steps = Generator[None, None, None]


def can_wait(versions: Iterable[int], step: int, bound: int) -> bool:
    """Whether gradients of these versions of the parameters all meet the bound, if applied oldest first from `step`."""
    return all(step + delay - version <= bound for delay, version in enumerate(sorted(versions)))


class _Server:
    def __init__(self, trainer: Trainer, channel: Channel) -> None:
        self.trainer, self.progress, self.channel = trainer, trainer.progress, channel
        given = trainer.options.max_staleness
        self.bound = 2 * (topology.count - 1) if given is None else given
        self.idle = list(range(1, topology.count))  # The workers that may have data, longest waiting first.
        self.pending: dict[int, int] = {}  # The version (step) of each busy worker's parameters.
        self.arrived: dict[int, tuple[Any, Metrics]] = {}
        self.checksums: set[int] = set()
        self.is_suspect = False  # Of the last update. The ranks then go to a barrier, and all stop at that step.
        self.tickets = 0  # If all read the same data, the nth task is for its nth batch.

    def assign_tasks(self, until: int | None) -> None:
        step = self.progress.step
        while self.idle and len(self.pending) <= self.bound and step + len(self.pending) != until:
            header = {"kind": "task", "step": step, "ticket": self.tickets}
            self.channel.send(worker := self.idle.pop(0), header, self.trainer.model[:2])
            self.pending[worker], self.tickets = step, self.tickets + 1

    def apply_one(self) -> bool:
        progress = self.progress
        for worker in sorted(self.arrived, key=self.pending.__getitem__):
            others = (version for other, version in self.pending.items() if other != worker)
            if can_wait(others, progress.step + 1, self.bound):
                (gradients, state), metrics = self.arrived.pop(worker)
                staleness = progress.step - self.pending.pop(worker)
                self.trainer.model, is_suspect = self.trainer.programs.apply(self.trainer.model, gradients, state)
                self.is_suspect = bool(is_suspect)
                self.trainer.reach(progress.step + 1)
                progress.metrics = metrics | {"staleness": float(staleness)}
                progress.staleness[staleness] = progress.staleness.get(staleness, 0) + 1
                self.idle.append(worker)
                return True
        return False

    def work(self, until: int | None) -> Steps:
        """Yields after each update, except that of the step `until`."""
        headers, is_asked_to_end = self.channel.headers(), False
        while True:
            if not (is_asked_to_end or self.is_suspect or self.trainer.wants_to_end):
                self.assign_tasks(until)
            if self.is_suspect:
                self.pending = {worker: self.pending[worker] for worker in self.pending.keys() - self.arrived}
                self.arrived.clear()
            if not self.pending:
                break
            if self.apply_one():
                if self.progress.step != until and not self.is_suspect:
                    yield
            elif (header := next(headers)) is None:
                continue
            elif header["kind"] == "gradient":
                self.checksums.add(header["checksum"])
                if len(self.checksums) > 1:
                    raise not_shared("data")
                worker = header["rank"]
                self.arrived[worker] = self.channel.arrays(worker, self.trainer.model[:2]), header["metrics"]
            elif header["kind"] == "no data":
                del self.pending[header["rank"]]
            else:
                is_asked_to_end = True
        for worker in range(1, topology.count):
            self.channel.send(worker, {"kind": "barrier"})
        for _ in range(1, topology.count):  # After its answer, none of a worker's messages is left unread.
            next(header for header in headers if header and header["kind"] == "at barrier")


class _Worker:
    def __init__(self, trainer: Trainer, channel: Channel, feed: Feed) -> None:
        self.trainer, self.progress, self.channel, self.feed = trainer, trainer.progress, channel, feed
        self.has_asked_to_end = False

    def work(self, until: int | None) -> Steps:
        """Yields when it receives the parameters of a new step."""
        for header in self.channel.headers():
            if header and header["kind"] == "barrier":
                return self.channel.send(0, {"kind": "at barrier"})
            if header:
                self.progress.params, self.progress.state = self.channel.arrays(0, self.trainer.model[:2])
                is_new = header["step"] != self.progress.step
                self.trainer.reach(header["step"])
                if is_new and self.progress.metrics:
                    yield
            if self.trainer.wants_to_end and not self.has_asked_to_end:
                self.channel.send(0, {"kind": "end"})
                self.has_asked_to_end = True
            if header:
                self.push(header["ticket"])

    def push(self, ticket: int) -> None:
        batch, programs = self.feed.take(), self.trainer.programs
        while batch and self.feed.source.is_shared and self.feed.given <= ticket:
            batch = self.feed.take()
        if batch is None:
            return self.channel.send(0, {"kind": "no data"})
        own = spread(batch, programs.layout.by_local_rows)
        # A worker is sent one step's parameters only once, so no key is used twice.
        seed = programs.seed(self.progress.step, topology.rank)
        *arrays, metrics = programs.differentiate(self.trainer.model, seed, *own)
        self.progress.metrics = to_floats(metrics)
        self.channel.send(
            0, {"kind": "gradient", "metrics": self.progress.metrics, "checksum": self.feed.checksum}, arrays
        )


def asynchronous_steps(trainer: Trainer, feed: Feed | None, channel: Channel) -> Steps:
    """`feed` is None on the server."""
    role, progress = _Server(trainer, channel) if feed is None else _Worker(trainer, channel, feed), trainer.progress
    while trainer.all_continue():
        until = trainer.options.next_barrier(progress.step)
        with without_collectives():
            yield from role.work(until)
        news = progress.step, progress.metrics, progress.staleness
        step, progress.metrics, progress.staleness = coordination.broadcast(news, "meets the others")
        trainer.reach(step)
        trainer.model = coordination.broadcast_state(trainer.model)
        trainer.check_finite()
        if progress.step != until:  # The data has run out, or a rank wants to end.
            return
        yield
