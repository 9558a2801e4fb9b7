"""Compiles the user's functions, with plain `jit`, into steps over the whole batch of all ranks."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import fjax.numpy as fnp
import fjax.random as random
import fjax.tree as tree
from fjax._api.autodiff.gradients import grad
from fjax._api.jit.transform import jit
from fjax._api.meshes.constraints import with_sharding_constraint
from fjax._api.vmap import vmap
from fjax._kit.conventions import path_text, widened
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError, ShapeError, StructureError
from fjax.lax.collectives import standing_for_devices
from fjax.optim._protocol import Transformation, apply_updates, choose, update_of
from fjax.sharding import NamedSharding
from fjax.train.loop.divergence import NanGuard
from fjax.train.loop.layout import Layout

Metrics = dict[str, float]
_STEP_FORM = "Return `loss, state, metrics`: the batch's mean loss, the next state, and a dict of scalars."


class TrainState(NamedTuple):
    params: Any
    state: Any
    optimizer: Any


def types_of(nodes: Any, root: str) -> dict[str, str]:
    named = tree.leaves_with_path(nodes)
    return {f"`{root}{path_text(path)}`": f"{fnp.asarray(x).dtype}{list(fnp.shape(x))}" for path, x in named}


def _weighted(metrics: Any, role: str) -> dict[str, tuple[Array, Array | None]]:
    """Each metric's mean, and its weight if it has one."""
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) and name for name in metrics):
        raise ArgumentError(f"`{role}` gave {metrics!r:.60} as its metrics.", "Return a dict from names to scalars.")
    pairs = {name: x if isinstance(x, tuple) and len(x) == 2 else (x, None) for name, x in metrics.items()}
    for name, pair in pairs.items():
        if shape := fnp.shape(pair[0]):
            raise ShapeError(f"`{role}` gave a {name!r} of shape {shape}.", "Return its mean over the batch.")
        if pair[1] is not None and (shape := fnp.shape(pair[1])):
            raise ShapeError(f"`{role}` gave {name!r} a weight of shape {shape}.", "Return the sum of the weights.")
    return tree.map(widened, pairs)  # type: ignore[no-any-return]


def _checked(result: Any, state: Any) -> tuple[Any, dict[str, Array]]:
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise ArgumentError(f"`step` returned {result!r:.60}.", _STEP_FORM)
    loss, following, metrics = result
    if (new := types_of(following, "")) != (old := types_of(state, "")) or (
        tree.structure(following) != tree.structure(state)
    ):
        raise StructureError(
            f"`step` was given a state of {old or state}, and returned one of {new or following}.",
            "The state must keep its structure, shapes and dtypes.",
        )
    pairs = _weighted(metrics, "step") | _weighted({"loss": loss}, "step")
    return choose(fnp.asarray(True), following, state), {name: mean for name, (mean, _) in pairs.items()}


def _examples(padded: Any, rows: int, by_rows: NamedSharding | None) -> Any:
    """The arrays of a `GlobalBatch` without their padding. Each device keeps its share."""
    return tree.map(lambda x: x if len(x) == rows else with_sharding_constraint(x[:rows], by_rows), padded)


class Programs:
    """The training, evaluation and update steps. Each is compiled when it is first called."""

    def __init__(
        self,
        step: Callable[..., Any],
        evaluate: Callable[..., Any] | None,
        optimizer: Transformation,
        key: Array,
        layout: Layout,
        guard: NanGuard,
    ) -> None:
        self.step, self.evaluate, self.key, self.layout, self.guard = step, evaluate, key, layout, guard
        self.update = update_of(optimizer, "train.run")
        # The model keeps its shardings, so that the next step is the same program, and can reuse its memory.
        results = layout.model, layout.whole, layout.whole
        self.train = jit(self._train, out_shardings=results, donate_argnums=0, static_argnums=3)
        self.measure = jit(self._measure, out_shardings=layout.whole, static_argnums=3)
        self.differentiate = jit(self._differentiate_alone, static_argnums=3)
        self.apply = jit(self._apply, donate_argnums=0)

    def seed(self, step: int, worker: int = 0) -> tuple[Array, np.ndarray]:
        """What a step makes its key from."""
        return self.key, np.array([step % 2**32, worker], np.uint32)

    def _named(self, function: Callable[[], Any]) -> Any:
        """Calls it where a named axis has one slice, the whole batch, so that a model may name the axis anywhere."""
        name, by_rows = self.layout.axis_name, self.layout.by_rows
        with standing_for_devices(name, by_rows._counts(1)[0] if by_rows else 1):
            return tree.map(lambda x: x[0], vmap(function, axis_name=name, axis_size=1)())

    def _differentiate(self, model: TrainState, seed: tuple[Array, Array], batch: Any) -> Any:
        key = random.fold_in(random.fold_in(seed[0], seed[1][0]), seed[1][1])

        def loss(params: Any) -> Any:
            state, metrics = self._named(lambda: _checked(self.step(params, model.state, key, batch), model.state))
            return metrics["loss"], (state, metrics)

        gradients, (state, metrics) = grad(loss, has_aux=True)(model.params)
        return gradients, state, metrics

    def _differentiate_alone(self, model: TrainState, seed: tuple[Array, Array], padded: Any, rows: int) -> Any:
        return self._differentiate(model, seed, _examples(padded, rows, self.layout.by_local_rows))

    def _apply(self, model: TrainState, gradients: Any, state: Any) -> tuple[TrainState, Array]:
        """The next model, and whether it may have stopped being finite."""
        updates, optimizer = self.update(gradients, model.optimizer, model.params)
        following = TrainState(apply_updates(model.params, updates), state, optimizer)
        return following, self.guard.suspects(following)

    def _train(self, model: TrainState, seed: tuple[Array, Array], padded: Any, rows: int) -> Any:
        gradients, state, metrics = self._differentiate(model, seed, _examples(padded, rows, self.layout.by_rows))
        return *self._apply(model, gradients, state), metrics

    def _measure(self, params: Any, state: Any, padded: Any, rows: int) -> Any:
        evaluate, batch = self.evaluate, _examples(padded, rows, self.layout.by_rows)
        assert evaluate is not None
        return self._named(lambda: _weighted(evaluate(params, state, batch), "evaluate"))


def to_floats(metrics: Mapping[str, Array]) -> Metrics:
    return {name: float(value) for name, value in metrics.items()}
