"""The ways in which a command fails, and how library errors become them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError


class InputError(Exception):
    """A file or an option cannot be used. The message names it and the cause. Exit status 2."""


class AgreementError(Exception):
    """An export does not compute what its checkpoint computes. Exit status 1."""


class SimulatorError(Exception):
    """A simulator's processes died in mid-run. Exit status 3."""


def describe(error: Exception) -> str:
    """One line that says what went wrong."""
    if isinstance(error, ValidationError):
        return "; ".join(
            ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")]))
            for fault in error.errors()
        )
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Turn whatever a decoder raises on `path` into one InputError: decoders share no error type."""
    if not path.exists():
        raise InputError(f"{path}: no such {what}")
    if path.is_file() and path.stat().st_size == 0:
        raise InputError(f"{path}: the {what} is an empty file")
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path}: not a readable {what} ({describe(error)})") from error


def check_format_version(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise InputError(
            f"{path}: format version {found} is unknown to this release, which reads up to {newest}; "
            "upgrade hsvt-deploy"
        )
