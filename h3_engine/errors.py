"""Exceptions whose message is written for the user. Any other exception is a bug."""


class H3Error(Exception):
    """The message is one sentence with the cause and, where there is one, the remedy.

    For API clients, `code` is a stable identifier and `param` names the request field that caused the error.
    """

    code = "error"

    def __init__(self, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.param = param


class InputError(H3Error, ValueError):
    """An invalid request or setting. Raised before any GPU time is spent."""

    code = "invalid_request"


class CheckpointError(H3Error):
    """Weights that are missing, corrupt, or not MiniMax-H3's."""

    code = "checkpoint_error"


class GenerationError(H3Error):
    """A run that started and could not finish."""

    code = "generation_error"
