"""Training steps, fused array code and the cost of a call."""

from suites import Workload

WORKLOADS = [
    Workload("softmax_train"),
    Workload("mlp_train"),
    Workload("lenet_train", unchecked_on=("torch",)),  # PyTorch draws a different dropout mask.
    Workload("lenet_predict_one"),
    Workload("bn_cnn_train"),
    Workload("transformer_train"),
    Workload("lstm_train"),
    Workload("per_example_grads"),
    Workload("norm_gelu_softmax"),
    Workload("nbody_forces"),
    Workload("pendulum_scan_grad", absent_from=("torch",)),  # Eager PyTorch would only time a Python loop.
    Workload("matmul_1024"),
    Workload("call_overhead"),
    Workload("eager_ops", compiled=False),
]
