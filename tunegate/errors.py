"""Errors written for the person who runs tunegate."""

import errno
import re

from tunegate.wording import quoted, redacted, unquoted


class TunegateError(Exception):
    """A failure whose message says what happened and what to do next."""

    exit_code = 1
    original: Exception | None = None
    """The error that this one stands for, if it comes from `without_quotes`."""
    public: str | None = None
    """The message for `without_quotes`, if the text of a row may stand in it outside curly quotes."""


class TransientError(TunegateError):
    """A failure that trying again may cure."""


class OutOfMemoryError(TransientError):
    """The same work may fit if it is cut into smaller pieces."""


class InputError(TunegateError):
    """The configuration, the data or the model cannot be used as given."""

    exit_code = 2


class AlreadyRunningError(TunegateError):
    """Another process is running this pipeline."""

    exit_code = 4


def brief(error: BaseException) -> str:
    """The gist of a library's exception, short enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return redacted(lines[0])[:300] if lines else type(error).__name__


def may_pass(error: BaseException) -> bool:
    """Whether a retry may cure the error."""
    return isinstance(error, TransientError) or not isinstance(error, TunegateError)


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or bool(re.search("out of memory|can't allocate memory", str(error)))


def explained(error: BaseException) -> str:
    """The message to show a person for any exception."""
    if isinstance(error, TunegateError):
        return str(error)
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "disk is full" in str(error):
        return "The disk is full. Free some of it and run again: finished training is kept."
    may_quote_a_row = isinstance(error, ValueError | LookupError | TypeError | AssertionError)
    return f"{type(error).__name__}: {quoted(brief(error), 300) if may_quote_a_row else brief(error)}"


def without_quotes(error: Exception) -> TunegateError:
    """An error that is retried like this one and has its traceback, but whose message quotes no row."""
    kind = TransientError if may_pass(error) else InputError if isinstance(error, InputError) else TunegateError
    public = error.public if isinstance(error, TunegateError) else None
    stand_in = kind(unquoted(public or explained(error))).with_traceback(error.__traceback__)
    stand_in.original = error
    return stand_in
