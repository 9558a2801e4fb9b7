"""Programs unlike the core ones, which show whether the scheduler's rules are general. They race JAX alone."""

from suites import Workload

_NAMES = (
    "residual_train", "depthwise_train", "odd_mlp_train", "gru_train", "embedding_train", "long_attention",
    "heat_stencil", "k_means", "metropolis", "sort_rows", "many_leaves", "graph_messages", "particles",
)  # fmt: skip
WORKLOADS = [Workload(name, is_dense=name in ("residual_train", "long_attention")) for name in _NAMES]
