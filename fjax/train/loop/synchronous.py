"""The state that both modes of a run share, and synchronous data-parallel training."""

import signal
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fjax.train.loop import coordination
from fjax.train.loop.batches import Feed, Sharder
from fjax.train.loop.hooks import Progress
from fjax.train.loop.options import Options
from fjax.train.loop.steps import Programs, TrainState, to_floats


@dataclass
class Trainer:
    options: Options
    programs: Programs
    progress: Progress
    is_signalled: bool = False  # This process has had a SIGTERM,
    is_terminated: bool = False  # and all know that one has.

    @property
    def model(self) -> TrainState:
        return TrainState(self.progress.params, self.progress.state, self.progress.optimizer_state)

    @model.setter
    def model(self, model: TrainState) -> None:
        self.progress.params, self.progress.state, self.progress.optimizer_state = model

    @property
    def wants_to_end(self) -> bool:
        return self.is_signalled or self.progress.is_stopping

    def reach(self, step: int) -> None:
        if step != self.progress.step:
            self.progress.step, self.progress.evaluation = step, None

    def check_finite(self) -> None:
        """Every rank calls it at the same step."""
        self.programs.guard.check(self.model, self.progress.step, self.progress.metrics.get("loss"))

    def all_continue(self) -> bool:
        """Every rank asks at the same step, and gets the same answer."""
        flags = coordination.gather_integers([self.progress.is_stopping, self.is_signalled], "is between two steps")
        self.progress.is_stopping, self.is_terminated = map(any, zip(*flags))
        is_complete = self.options.max_steps is not None and self.progress.step >= self.options.max_steps
        return not (is_complete or self.progress.is_stopping or self.is_terminated)

    @contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        """Only the main thread can have handlers, and one that Python did not install cannot be put back."""
        previous = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread() or previous is None:
            yield
            return
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_signalled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)
        if self.is_signalled and not self.is_terminated:  # It came after the last `all_continue`.
            signal.raise_signal(signal.SIGTERM)


def synchronous_steps(trainer: Trainer, feed: Feed) -> Generator[None, None, None]:
    sharder, programs, progress = Sharder(feed, trainer.programs.layout.by_rows), trainer.programs, trainer.progress
    while trainer.all_continue() and (batch := sharder.next("reads a batch")):
        trainer.model, is_suspect, metrics = programs.train(trainer.model, programs.seed(progress.step), *batch)
        trainer.reach(progress.step + 1)
        progress.metrics = to_floats(metrics)
        progress.staleness[0] = progress.staleness.get(0, 0) + 1
        if is_suspect:
            trainer.check_finite()
        yield
