"""Passes that only a GPU gains by."""
