"""Errors that the user can mend."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A fault in the flags or the files, which the command shows without a traceback."""


@contextmanager
def explaining(failure: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """Turns an error into a UserError of one line, which starts with `failure`.

    By default that is any error, because libraries raise all kinds for a bad file or a full disk.
    """
    try:
        yield
    except kind as error:
        cause = re.sub(r"\s*\n\s*", " ", _cause(error, failure))
        raise UserError(f"{failure}: {cause[:600]}") from None


def _cause(error: Exception, failure: str) -> str:
    if isinstance(error, OSError) and error.filename and str(error.filename) in failure:
        return str(error.strerror)  # The whole message would name the file a second time.
    if isinstance(error, KeyError) or not str(error):
        return repr(error)  # These say too little without their type.
    return str(error)
