"""The CUDA back end. Making source and a launch plan is pure; only running them needs CuPy and a GPU."""
