"""What a call of a library returns. Programs are compiled against these numbers, so they never change."""

from enum import IntEnum


class Status(IntEnum):
    OK = 0
    NULL_POINTER = 1
    BAD_SIZE = 2
    TOO_LARGE = 3
    OVERLAP = 4
    NO_MEMORY = 5
    WRONG_CPU = 6
    BAD_THREADS = 7
