"""Why a request was not served. A link tells the kinds apart by their status."""


class RequestError(Exception):
    """A failure of the server's own. `param` names the request field at fault, if one is."""

    status = 500
    harmful = False  # the request itself crashes workers, so nobody should repeat it

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.message = message
        self.param = param

    def __str__(self) -> str:
        return self.message


class InvalidRequest(RequestError):
    status = 400


class TooLong(InvalidRequest):
    """Clients know this failure by its first words, and then shorten their history."""

    WORDS = "This model's maximum context length is"

    def __init__(self, tokens: int, limit: int, however: str, param: str) -> None:
        super().__init__(f"{self.WORDS} {limit} tokens. However, {however}", param)
        self.args = tokens, limit, however, param  # for pickle
        self.tokens, self.limit = tokens, limit


class NotFound(RequestError):
    status = 404


class Overloaded(RequestError):
    status = 429


class Unavailable(RequestError):
    status = 503


class TimedOut(RequestError):
    status = 408  # the deadline is the client's own
