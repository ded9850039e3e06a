"""Creates the daemon's socket."""

import contextlib
import fcntl
import os
import socket
import stat

from rankwatch.model.errors import Unreachable


class Listener:
    """Claims the path at once, and creates the socket only when the daemon can answer."""

    def __init__(self, path: str) -> None:
        self.path = path
        previous_mask = os.umask(0o022)
        try:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            self._lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with contextlib.suppress(FileNotFoundError):
                if not stat.S_ISSOCK(os.lstat(path).st_mode):
                    raise OSError("a file that is not a socket is in the way")
                os.unlink(path)
        except BlockingIOError:
            raise Unreachable(f"another daemon is already using {path}") from None
        except OSError as error:
            raise self._unusable(error) from None
        finally:
            os.umask(previous_mask)

    def bind(self) -> socket.socket:
        listening = socket.socket(socket.AF_UNIX)
        # Open to all users: each sees only their own jobs.
        previous_mask = os.umask(0o111)
        try:
            listening.bind(self.path)
            listening.listen(socket.SOMAXCONN)
        except OSError as error:
            raise self._unusable(error) from None
        finally:
            os.umask(previous_mask)
        return listening

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path)

    def _unusable(self, error: OSError) -> Unreachable:
        reason = error.strerror or error
        return Unreachable(f"cannot listen on {self.path}: {reason}; set RANKWATCH_SOCKET")
