"""Errors written for the person who runs tunegate."""

import errno
import re

from tunegate.wording import quoted, redacted, unquoted

DISK_FULL = "The disk is full. Free some of it and run again: finished training is kept."


class TunegateError(Exception):
    """A failure whose message says what happened and what to do next."""

    exit_code = 1
    original: Exception | None = None
    """The error that this one stands for, if it comes from `without_quotes`."""
    public: str | None = None
    """The redacted message for `without_quotes`, if this one may contain row text outside curly quotes."""


class TransientError(TunegateError):
    """A transient failure, which is worth retrying."""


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
    """Whether the error may be transient, and so is worth retrying. Any unexpected exception counts as such."""
    return isinstance(error, TransientError) or not isinstance(error, TunegateError)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this is an out-of-memory error. It goes by the message too, as torch raises a RuntimeError on the CPU."""
    return isinstance(error, MemoryError) or bool(re.search("out of memory|can't allocate memory", str(error)))


def explained(error: BaseException) -> str:
    """The message to show a person for any exception."""
    if isinstance(error, TunegateError):
        return str(error)
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "disk is full" in str(error):
        return DISK_FULL
    may_quote_a_row = isinstance(error, ValueError | LookupError | TypeError | AssertionError)
    return f"{type(error).__name__}: {quoted(brief(error), 300) if may_quote_a_row else brief(error)}"


def without_quotes(error: Exception) -> TunegateError:
    """A copy of the error with row text redacted from its message. It keeps the traceback and the retry behaviour."""
    kind: type[TunegateError]
    if may_pass(error):
        kind = TransientError
    elif isinstance(error, InputError):
        kind = InputError
    else:
        kind = TunegateError
    public = error.public if isinstance(error, TunegateError) else None
    stand_in = kind(unquoted(public or explained(error))).with_traceback(error.__traceback__)
    stand_in.original = error
    return stand_in
