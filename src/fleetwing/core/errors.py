"""Errors that a user can act on. Each gives the fact, the numbers and the way out."""


class FleetwingError(Exception):
    """Base of every error that is shown without a traceback."""

    def __init__(self, message: str, *, fix: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message} {self.fix}" if self.fix else self.message


class ConfigError(FleetwingError, ValueError):
    """A setting is invalid, or cannot be honoured on this machine."""


class ModelError(FleetwingError):
    """A model cannot be found, read or run."""


class RequestError(FleetwingError, ValueError):
    """One request is invalid. `field` names the part at fault."""

    def __init__(self, message: str, *, field: str | None = None, fix: str | None = None) -> None:
        super().__init__(message, fix=fix)
        self.field = field


class EngineError(FleetwingError, RuntimeError):
    """The engine failed a valid request, or has stopped."""
