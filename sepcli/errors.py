"""Errors that are reported to the user. Each message is one line that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class SepcliError(Exception):
    """An error in an input, a model or the environment: exit status 1."""


class UsageError(SepcliError):
    """Options that are invalid for any input: exit status 2."""


class SetupError(SepcliError):
    """An error that affects every input of a batch, such as a model that does not load."""


def make_missing_extra_error(extra: str, feature: str) -> SetupError:
    return SetupError(f"{feature} needs the {extra} extra: pip install 'sepcli[{extra}]'")


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Prefix the message of each SepcliError or OSError in the block with `subject`, usually a path."""
    try:
        yield
    except (UsageError, SetupError, BrokenPipeError):
        raise
    except SepcliError as error:
        raise SepcliError(f"{subject}: {error}") from error
    except OSError as error:
        is_other_file = error.filename not in (None, str(subject))
        cause = f"{error.filename}: {error.strerror}" if is_other_file else error.strerror or error
        raise SepcliError(f"{subject}: {cause}") from error
