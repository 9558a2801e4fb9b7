"""Differentiation and batching. Each transform yields plain IR, so they nest in any order."""
