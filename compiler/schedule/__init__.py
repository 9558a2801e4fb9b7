"""Turns an optimised program into kernels in the loop IR, and plans their memory."""
