"""Words from outside must not steer the terminal."""

from argparse import ArgumentParser

from lightning_unlearn.errors import printable


def escape_complaints(parser: ArgumentParser) -> None:
    """A parser repeats the words that it rejects, as they were typed."""
    complain = parser.error
    vars(parser)["error"] = lambda message, *cause: complain(printable(message), *cause)
