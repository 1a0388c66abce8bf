"""Defines the error with which the server refuses a request, in the form that OpenAI's clients read."""

from http import HTTPStatus
from typing import Any, Self

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


class ApiError(Exception):
    """A request cannot be answered. `param` names the field at fault, and `code` is what clients test for."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = HTTPStatus.BAD_REQUEST
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @classmethod
    def internal(cls, error: Exception) -> Self:
        """Make the error for a fault of the server's own. Its details are for the log, and not for the client."""
        message = f"The server could not answer this request: {type(error).__name__}."
        return cls(message, status=HTTPStatus.INTERNAL_SERVER_ERROR)

    def body(self) -> dict[str, Any]:
        """Return the JSON object that is sent to the client."""
        kind = "server_error" if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def unsupported(param: str, reason: str) -> ApiError:
    """Make the error for a part of the protocol that this server cannot honour."""
    return ApiError(f"Unsupported parameter: '{param}'. {reason}", param, "unsupported_parameter")
