"""The exit statuses."""

from enum import IntEnum


class Status(IntEnum):
    DONE = 0
    DIFFERENT = 1
    ERROR = 2
    INTERRUPTED = 130
    CLOSED_PIPE = 141
