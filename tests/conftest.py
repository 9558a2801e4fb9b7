"""Keeps the tests, and the processes that they start, on the CPU even where there is a GPU."""

import os

os.environ["FJAX_PLATFORM"] = os.environ["JAX_PLATFORMS"] = "cpu"
