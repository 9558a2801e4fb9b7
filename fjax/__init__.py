"""fjax: a JAX-style array compiler."""

from fjax.backends.eager import evaluate_primitive
from fjax.compiler.tracing import install_evaluator

install_evaluator(evaluate_primitive)
