"""Writes the files that people pass on: bundles and pages."""

import contextlib
import os
import stat
import tempfile

from rankwatch.model.errors import BadRequest
from rankwatch.model.messages import msg


def save(data: bytes, path: str) -> None:
    """Writes the file atomically, with mode 0600 whatever was there."""
    try:
        if os.path.lexists(path) and not stat.S_ISREG(os.lstat(path).st_mode):
            raise OSError(msg("it is not a regular file"))
        descriptor, draft = tempfile.mkstemp(prefix=".rankwatch-", dir=os.path.dirname(path) or ".")
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(draft, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
    except OSError as error:
        raise BadRequest(
            msg("cannot write {path}: {reason}", path=path, reason=error.strerror or error)
        ) from None
