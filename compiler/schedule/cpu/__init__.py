"""Schedules for CPUs: vectors, register tiles and tasks for threads."""
