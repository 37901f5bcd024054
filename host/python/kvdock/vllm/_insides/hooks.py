"""vLLM tells a connector little, so the connector wraps the few methods that it must hear of."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(
    owner: Any,
    name: str,
    before: Callable[[], object] = lambda: None,
    after: Callable[[Any], object] = lambda result: None,
) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        before()
        result = method(*arguments, **keywords)
        after(result)
        return result

    setattr(owner, name, call)
