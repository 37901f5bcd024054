"""Why the cache can be off."""

from typing import Literal, get_args

# The values of the metric's label.
Reason = Literal["release", "model", "unnamed_weights", "changed_weights", "error"]
REASONS: tuple[Reason, ...] = get_args(Reason)


class UnsupportedError(ValueError):
    """The engine has something that the connector cannot account for. The text says what to do."""

    def __init__(self, reason: Reason, text: str) -> None:
        super().__init__(reason, text)
        self.reason, self.text = reason, text

    def __str__(self) -> str:
        return self.text

    @classmethod
    def of(cls, error: Exception) -> "UnsupportedError":
        if isinstance(error, cls):
            return error
        return cls("error", f"the connector met {error!r}; report that, with vLLM's version")


def cannot_cache(what: str, remedy: str = "serve another model") -> UnsupportedError:
    return UnsupportedError("model", f"it cannot cache {what}; {remedy}")
