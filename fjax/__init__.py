"""fjax: a JAX-style array compiler."""

from fjax import dtypes, errors, lax, nn, numpy, random, tree, tree_util
from fjax._api.autodiff import grad, jvp, value_and_grad, vjp
from fjax._api.config import config, enable_x64
from fjax._api.custom_jvp import custom_jvp
from fjax._api.jit import block_until_ready, jit
from fjax._api.shapes import ShapeDtypeStruct, eval_shape
from fjax._api.vmap import vmap
from fjax.backends.eager import evaluate_primitive as _evaluate_primitive
from fjax.compiler.array import Array
from fjax.compiler.dtypes import FLOAT0 as float0
from fjax.compiler.tracing import install_evaluator as _install_evaluator

__all__ = [
    "Array",
    "ShapeDtypeStruct",
    "block_until_ready",
    "config",
    "custom_jvp",
    "dtypes",
    "enable_x64",
    "errors",
    "eval_shape",
    "float0",
    "grad",
    "jit",
    "jvp",
    "lax",
    "nn",
    "numpy",
    "random",
    "tree",
    "tree_util",
    "value_and_grad",
    "vjp",
    "vmap",
]

_install_evaluator(_evaluate_primitive)
