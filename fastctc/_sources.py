"""Tells one state of fastctc's files from another, for whatever is cached on disk."""

import functools
import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).parent


@functools.cache
def source_digest(*patterns: str) -> str:
    """Of the contents of the package's files that match."""
    digest = hashlib.sha256()
    for pattern in patterns:
        for path in sorted(_PACKAGE.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
