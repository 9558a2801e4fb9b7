"""The compiler: typed IR, primitives, tracing, transforms, passes and scheduling. It sees flat lists only."""

from fjax.compiler import operators  # noqa: F401  (every rule uses the operators that it attaches to `Array`)
