"""The compiler: typed IR, primitives, tracing, transforms, passes and scheduling. It sees flat lists only."""
