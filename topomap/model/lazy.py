"""A cached property that a fork cannot leave locked.

Python 3.11's `functools.cached_property` holds one lock for all instances while it computes. A
child that is forked meanwhile, by another thread, would wait for that lock for ever.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """Computes an attribute on first use. If two threads both do, the first result stays."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute = compute
            self.__doc__ = compute.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
