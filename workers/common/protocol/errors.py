"""The errors with which a request can fail. On a link, the HTTP status identifies the class."""


class RequestError(Exception):
    """The base class, and by itself an internal error. `param` names the field at fault, if any."""

    status = 500
    harmful = False  # whether the request itself crashes workers, and so must not be retried

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.message = message
        self.param = param

    def __str__(self) -> str:
        return self.message


class InvalidRequest(RequestError):
    """The request is malformed, or asks for what the model cannot do."""

    status = 400


class TooLong(InvalidRequest):
    """The request exceeds the context length.

    Clients recognise this error by its first words, and then shorten their history.
    """

    WORDS = "This model's maximum context length is"

    def __init__(self, tokens: int, limit: int, however: str, param: str) -> None:
        super().__init__(f"{self.WORDS} {limit} tokens. However, {however}", param)
        self.args = tokens, limit, however, param  # for pickle
        self.tokens, self.limit = tokens, limit


class NotFound(RequestError):
    """The request names something that does not exist, such as a model."""

    status = 404


class Overloaded(RequestError):
    """A queue is full or a limit is reached, so the client should retry later."""

    status = 429


class Unavailable(RequestError):
    """No worker can serve the request now."""

    status = 503


class TimedOut(RequestError):
    """The request did not finish within the timeout that it set."""

    status = 408  # The deadline is the client's own, so this is no server error.


def aborted() -> Unavailable:
    """Return the error for an aborted request whose reply has no way to say so."""
    return Unavailable("The server's operator aborted the request; send it again.")
