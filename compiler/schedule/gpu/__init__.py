"""Schedules for GPUs: blocks of threads, teams that share a reduction, and tiles in shared memory."""
