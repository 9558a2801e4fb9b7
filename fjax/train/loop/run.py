"""`run`: the training loop, the same for one process or many."""

import math
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import fjax.random as random
import fjax.tree as tree
from fjax._api.arguments import check_callable
from fjax._api.config.devices import local_device_count
from fjax._kit.conventions import path_text
from fjax.backends.cluster.topology import topology
from fjax.compiler.errors import ArgumentError, UnsupportedError
from fjax.distributed._launch import initialize
from fjax.distributed._sharded import unshard
from fjax.experimental.multihost_utils import gather_objects
from fjax.optim._protocol import Transformation, update_of
from fjax.train.checkpoints.boxes import holds_split, is_split, sharding_of
from fjax.train.checkpoints.collective import on_first
from fjax.train.checkpoints.directory import PathLike
from fjax.train.loop import coordination
from fjax.train.loop.batches import ARRAYS, DataSource, Feed, Sharder
from fjax.train.loop.divergence import NanGuard
from fjax.train.loop.hooks import Hook, Progress
from fjax.train.loop.layout import as_global, as_plain, layout_of
from fjax.train.loop.logdir import Positions, locked, open_writer, positions_for, resume, save_state
from fjax.train.loop.options import Options, directory_of, is_due
from fjax.train.loop.steps import Programs, TrainState, types_of
from fjax.train.loop.synchronous import Trainer, synchronous_steps


def _built(init: Callable[..., Any], optimizer: Transformation, key: Any) -> TrainState:
    if not isinstance(pair := init(key), tuple) or len(pair) != 2:
        raise ArgumentError(f"`init` returned {pair!r:.60}.", "Return `params, state`. The state may be `{}`.")
    model = TrainState(pair[0], pair[1], optimizer.init(pair[0]))
    facts = types_of(model, "")
    for path, leaf in tree.leaves_with_path(model):
        if sharding := sharding_of(leaf):
            facts[f"`{path_text(path)}`"] += f" as {sharding._with_splits(sharding._splits(leaf.ndim)).spec}"
    coordination.check_same(facts, "builds the state", "`init` must give the same shapes and shardings on every rank.")
    return model


def _evaluate(trainer: Trainer, source: DataSource) -> None:
    totals, weights = defaultdict[str, float](float), defaultdict[str, float](float)
    programs, model, examples = trainer.programs, trainer.model, 0
    with closing(source.open(topology.rank, topology.count)) as feed:
        sharder = Sharder(feed, programs.layout.by_rows)
        while batch := sharder.next("evaluates"):
            examples += batch.rows
            for name, (mean, given) in programs.measure(model.params, model.state, *batch).items():
                weight = batch.rows if given is None else float(given)
                if not 0 <= weight < math.inf:
                    raise ArgumentError(f"`evaluate` gave {name!r} the weight {weight}.", "Give a count, of 0 or more.")
                totals[name] += float(mean) * weight if weight else 0  # The mean of nothing may be NaN.
                weights[name] += weight
    if not examples:
        raise ArgumentError("`validation` has no examples.", "Give it some, or leave it and `evaluate` out.")
    trainer.progress.evaluation = {name: x / weights[name] if weights[name] else math.nan for name, x in totals.items()}
    if writer := trainer.progress.writer:
        writer.scalars({"validation": trainer.progress.evaluation}, trainer.progress.step)


def _summarize(progress: Progress, histograms: bool) -> None:
    if progress.writer:
        progress.writer.scalars({"train": progress.metrics}, progress.step)
    for path, leaf in tree.leaves_with_path(progress.params) if histograms else ():
        whole = unshard(leaf) if is_split(leaf) else leaf  # Every rank takes part, and one leaf is whole at a time.
        if progress.writer:
            progress.writer.histogram("/".join(filter(None, ["params", path_text(path)])), whole, progress.step)


def _call_hooks(trainer: Trainer, hooks: list[Hook]) -> None:
    layout, held = trainer.programs.layout, trainer.model
    if layout.is_hidden:
        trainer.model = as_plain(held)
    for hook in hooks:
        hook(trainer.progress)
    if layout.is_hidden:
        trainer.model = as_global(trainer.model, held)


@contextmanager
def _steps(trainer: Trainer, feed: Feed | None, is_async: bool) -> Iterator[Generator[None, None, None]]:
    if not is_async:
        assert feed is not None
        yield synchronous_steps(trainer, feed)
        return
    from fjax.train.loop.messages import Channel
    from fjax.train.loop.parameter_server import asynchronous_steps

    channel = Channel()
    try:
        with closing(asynchronous_steps(trainer, feed, channel)) as steps:
            yield steps
    except BaseException as error:
        channel.report(error)
        raise
    channel.close()


def _train(
    trainer: Trainer,
    data: DataSource,
    validation: DataSource | None,
    hooks: list[Hook],
    directory: Path | None,
    saved: Positions | None,
) -> None:
    options, progress = trainer.options, trainer.progress
    servers = int(options.mode == "async" and topology.count > 1)
    index, count = topology.rank - servers, topology.count - servers
    positions = positions_for(saved, 1 if data.is_shared else count)
    feed = None if index < 0 else data.open(index, count, positions[index % len(positions)])
    saved_step = None if saved is None else progress.step

    def save() -> int:
        assert directory is not None
        trainer.check_finite()  # A hook may have changed the model since the step was checked.
        all_positions = gather_objects(feed and feed.position(), "saves a checkpoint")[servers:]
        all_positions = [max(all_positions)] if data.is_shared else all_positions
        save_state(directory, trainer.model, progress.step, all_positions, options.keep)
        return progress.step

    with closing(feed) if feed else nullcontext(), trainer.catching_sigterm() if directory else nullcontext():
        with _steps(trainer, feed, bool(servers)) as steps:
            for _ in steps:
                if validation and is_due(progress.step, options.evaluate_every):
                    _evaluate(trainer, validation)
                if is_due(progress.step, options.summary_every):
                    _summarize(progress, options.histograms and directory is not None)
                if hooks:
                    _call_hooks(trainer, hooks)
                if is_due(progress.step, options.checkpoint_every):
                    saved_step = save()
        if directory and saved_step != progress.step:
            save()
        trainer.all_continue()  # No rank gives up its handler, or exits, before the checkpoint is whole.


def run(
    init: Callable[..., Any],
    step: Callable[..., Any],
    optimizer: Transformation,
    data: Any,
    *,
    mode: str = "sync",
    max_steps: int | None = None,
    logdir: PathLike | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    hooks: Iterable[Hook] = (),
    after_training: Hook | None = None,
    evaluate: Callable[..., Any] | None = None,
    validation: Any = None,
    evaluate_every: int | None = None,
    checkpoint_every: int | None = 1000,
    keep: int | None = 3,
    summary_every: int | None = 100,
    histograms: bool = False,
    max_staleness: int | None = None,
    axis_name: Hashable = "ranks",
) -> Progress:
    """Trains, alone or on all ranks of a job, until `max_steps`, the end of the data, or a hook's `stop()`.

    `init(key)` gives `params, state`, which may be sharded. `step(params, state, key, batch)` is pure, and gives `loss,
    state, metrics` for the whole batch of all devices: the runner differentiates the loss, and applies `optimizer`.
    `evaluate(params, state, batch)` gives a dict of means, which are taken over `validation` every `evaluate_every`
    steps and at the end. A batch counts by its examples, or by `weight` where an entry is a pair `(mean, weight)`. Each
    of `hooks` is called with the `Progress` after each step, and `after_training` once, on every rank.

    `data` is a pipeline or an iterable of batches, or arrays with a `batch_size`, which the runner shares out. Or it is
    a function of `(index, count)` that gives a rank its own. In the `mode` "sync", a step is one `jit`, whose batch is
    split over all devices, or if the model is on a mesh over its axis `axis_name`, or else its first. In "async", rank
    0 is a parameter server, which applies the gradients of the others as they come, none more than `max_staleness`
    updates old: by default twice the number of workers.

    A run resumes from `logdir`, and writes checkpoints and summaries there. On SIGTERM it then saves, and exits with
    the status 143. `FJAX_MAX_STEPS` and `FJAX_LOGDIR` are the defaults of `max_steps` and `logdir`.
    A step that makes the model NaN or infinite raises `FloatingPointError` on every rank, and is not saved.
    """
    initialize()
    directory = directory_of(logdir)
    options = Options(
        mode, max_steps, batch_size, seed, max_staleness, evaluate_every, checkpoint_every, summary_every, keep,
        bool(histograms), axis_name,
    )  # fmt: skip
    hooks = list(hooks) if isinstance(hooks, Iterable) else [hooks]
    for function in [init, step, *hooks, *(each for each in (evaluate, after_training) if each is not None)]:
        check_callable(function, "train.run")
    update_of(optimizer, "train.run")
    if (evaluate is None) != (validation is None) or (evaluate_every and evaluate is None):
        raise ArgumentError("to evaluate, a run needs both `evaluate` and `validation`.", "Pass the two together.")
    if isinstance(validation, Iterator):
        raise ArgumentError("`validation` can be read only once.", "Pass a list, a pipeline, or arrays.")
    source = DataSource(data, "data", options.batch_size, options.seed, repeats=options.max_steps is not None)
    held_out = None if validation is None else DataSource(validation, "validation", options.batch_size)
    if batch_size and not any(isinstance(each, ARRAYS) or callable(each) for each in (data, validation)):
        raise ArgumentError(
            "`batch_size` is for whole arrays, and this data is already in batches.",
            "Leave it out, or pass the arrays as a tuple or a dict.",
        )
    form = lambda source: source and ("shared" if source.is_shared else "a function")
    facts = {"`logdir`": directory and "given", "`data`": form(source), "`validation`": form(held_out)}
    facts["the number of local devices"] = str(local_device_count())
    coordination.check_same(
        options.described() | {name: fact for name, fact in facts.items() if fact},
        "starts a run",
        "Give every rank the same arguments, FJAX_MAX_STEPS and FJAX_LOGDIR.",
    )
    options.checkpoint_every = options.checkpoint_every if directory else None

    first_key, step_key = random.split(random.key(options.seed))
    model = _built(init, optimizer, first_key)
    is_async = mode == "async" and topology.count > 1
    if is_async and holds_split(model):
        raise UnsupportedError("a sharded state cannot be trained asynchronously.", 'Use `mode="sync"`.')
    layout = layout_of(model, axis_name)
    guard = NanGuard(model, directory)
    with ExitStack() as stack:
        if directory:
            on_first(lambda: stack.enter_context(locked(directory)), "takes the log directory")
        model, first_step, saved = (directory and resume(directory, model)) or (model, 0, None)
        model = coordination.broadcast_state(model, None if is_async else tree.leaves(layout.model))
        if saved is not None:
            guard.check_restored(model, first_step)
        progress = Progress(first_step, model.params, model.state, model.optimizer, topology.rank)
        trainer = Trainer(options, Programs(step, evaluate, optimizer, step_key, layout, guard), progress)
        del model  # A worker's copy is replaced, and not donated.
        if directory and topology.rank == 0 and options.summary_every:
            progress.writer = open_writer(directory, first_step + 1)
            stack.enter_context(progress.writer or nullcontext())
        _train(trainer, source, held_out, hooks, directory, saved)
        if trainer.is_terminated:
            if topology.rank == 0:
                print(f"Terminated at step {progress.step}, which is saved in {directory}.", file=sys.stderr)
            raise SystemExit(128 + signal.SIGTERM)
        if held_out and progress.evaluation is None:
            _evaluate(trainer, held_out)
        if layout.is_hidden:
            trainer.model = as_plain(trainer.model)
        if after_training:
            after_training(progress)
    return progress
