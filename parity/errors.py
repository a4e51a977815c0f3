"""The error that users see."""


class ParityError(Exception):
    """A bad call or bad input. The message names the cause and the fix; the CLI exits 2."""
