"""Data sets, as NumPy arrays."""

from fjax.data import mnist
from fjax.data.idx import DataError

__all__ = ["DataError", "mnist"]
