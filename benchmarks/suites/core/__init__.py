"""Training steps, fused array code and the cost of a call."""

from suites import Workload

WORKLOADS = [
    Workload("softmax_train"),
    Workload("mlp_train", is_dense=True),
    Workload("lenet_train", is_dense=True, unchecked_on=("torch", "torch.compile")),  # Their dropout masks differ.
    Workload("lenet_predict_one"),
    Workload("bn_cnn_train", is_dense=True),
    Workload("transformer_train", is_dense=True),
    Workload("lstm_train", is_dense=True),
    Workload("per_example_grads"),
    Workload("norm_gelu_softmax"),
    Workload("nbody_forces"),
    Workload("pendulum_scan_grad"),  # PyTorch would only time a Python loop.
    Workload("matmul_1024", is_dense=True),
    Workload("call_overhead"),
    Workload("eager_ops", compiled=False),
]
