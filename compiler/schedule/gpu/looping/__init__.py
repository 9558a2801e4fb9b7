"""Loops on a GPU: as one kernel where that is possible, and otherwise with few passes over their carries."""
