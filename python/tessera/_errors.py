"""The exceptions that the engine's errors become."""

from typing import Any


class Error(RuntimeError):
    """Anything that the engine refuses or fails at. The message names the cause and the way out."""

    results: list[Any] | None = None
    """If a request failed while its batch ran: every request's output, or its error, in order."""


class RequestError(Error, ValueError):
    """The request is at fault. The engine, and every other request, is unharmed."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        """The option at fault, if it is known."""
        self.code = code
        """OpenAI's code for the error, such as `context_length_exceeded`."""
