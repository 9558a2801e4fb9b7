"""Optimisers and a training step in JAX's API."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Optimizer(NamedTuple):
    update: Callable  # (parameters, gradients, count, *moments) -> (parameters, *moments)
    moment_count: int  # Each moment has the shape of the parameters and starts at zero.


def sgd(rate):
    def update(parameters, gradients, count):
        return (jax.tree.map(lambda weight, gradient: weight - rate * gradient, parameters, gradients),)

    return Optimizer(update, 0)


def momentum(rate):
    def update(parameters, gradients, count, velocities):
        velocities = jax.tree.map(lambda velocity, gradient: 0.9 * velocity + gradient, velocities, gradients)
        return jax.tree.map(lambda weight, velocity: weight - rate * velocity, parameters, velocities), velocities

    return Optimizer(update, 1)


def adagrad(rate):
    def move(weight, gradient, square):
        return weight - rate * gradient / (jnp.sqrt(square) + 1e-8)

    def update(parameters, gradients, count, squares):
        squares = jax.tree.map(lambda square, gradient: square + gradient * gradient, squares, gradients)
        return jax.tree.map(move, parameters, gradients, squares), squares

    return Optimizer(update, 1)


def adam(rate):
    def update(parameters, gradients, count, means, squares):
        def move(weight, mean, square):
            return weight - rate * (mean / (1 - 0.9**count)) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)

        means = jax.tree.map(lambda mean, gradient: 0.9 * mean + 0.1 * gradient, means, gradients)
        squares = jax.tree.map(
            lambda square, gradient: 0.999 * square + 0.001 * gradient * gradient, squares, gradients
        )
        return jax.tree.map(move, parameters, means, squares), means, squares

    return Optimizer(update, 2)


def to_arrays(tree):
    return jax.tree.map(jnp.array, tree)


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1).mean()


def training_step(model, data, optimizer):
    """A step that trains `model(parameters, examples, key)` on one batch and returns the loss."""
    parameters, examples, labels = to_arrays(data)
    moments = [jax.tree.map(jnp.zeros_like, parameters) for _ in range(optimizer.moment_count)]
    state = jnp.array(1, jnp.int32), parameters, *moments

    def loss_of(parameters, examples, labels, key):
        return cross_entropy(model(parameters, examples, key), labels)

    def advance(state, examples, labels):
        count, parameters, *moments = state
        key = jax.random.fold_in(jax.random.key(0), count)
        loss, gradients = jax.value_and_grad(loss_of)(parameters, examples, labels, key)
        return (count + 1, *optimizer.update(parameters, gradients, count, *moments)), loss

    compiled_advance = jax.jit(advance, donate_argnums=0)

    def step():
        nonlocal state
        state, loss = compiled_advance(state, examples, labels)
        return loss

    return step
