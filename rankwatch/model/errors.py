"""Errors whose message is one line for the user. `code` names them on the wire."""


class RankwatchError(Exception):
    code = "internal"
    exit_status = 3


class NotFound(RankwatchError):
    """Nothing is known of the subject, or it is another user's."""

    code = "not_found"
    exit_status = 1


class BadRequest(RankwatchError):
    """The arguments, the settings or a socket message make no sense."""

    code = "bad_request"
    exit_status = 2


class Unreachable(RankwatchError):
    """The daemon or the store cannot be used."""

    code = "unreachable"
    exit_status = 3


class NoDaemon(Unreachable):
    """Nothing listens on the socket, and the caller is not under `rankwatch run` either."""


class LostDaemon(Unreachable):
    """It went away in the middle of a call, as it does when it is restarted."""
