"""What can go wrong with a file of data."""

from fjax.compiler.errors import FjaxError


class DataError(FjaxError, ValueError):
    """A file is missing, damaged or not what was expected. The message is one line, which starts with its path."""

    def __str__(self) -> str:
        return f"{self.problem} {self.advice}".rstrip()  # The fault is in the file, so no source line is shown.
