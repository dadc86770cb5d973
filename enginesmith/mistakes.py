"""Reports all of an input's mistakes in one error, where a check would stop at the first.

Inside `all_mistakes`, `mistake` records its message and returns, so that the check can carry on
with what is left. Outside, it raises. Either way the caller ends up with an InputError.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from enginesmith.errors import InputError

MAX_SHOWN = 50

_found: ContextVar[list[str] | None] = ContextVar("mistakes", default=None)


def mistake(*messages: str) -> None:
    """Report what cannot work. Each message is a line that says what to change."""
    if (found := _found.get()) is not None:
        found.extend(messages)
    elif messages:
        raise InputError("\n".join(messages))


@contextmanager
def all_mistakes() -> Iterator[list[str]]:
    """Gather a block's mistakes. The outermost such block raises them together when it ends."""
    if (outer := _found.get()) is not None:
        yield outer
        return
    found: list[str] = []
    token = _found.set(found)
    try:
        yield found
    except InputError as error:
        if not found:
            raise
        found.append(str(error))
    except Exception:
        if not found:  # otherwise it may only follow from them, and they come first
            raise
    finally:
        _found.reset(token)
    if found:
        lines = list(dict.fromkeys(found))
        more = [f"And {len(lines) - MAX_SHOWN:,} more."] if len(lines) > MAX_SHOWN else []
        raise InputError("\n".join([*lines[:MAX_SHOWN], *more]))


@contextmanager
def checking(prefix: str = "") -> Iterator[None]:
    """Take an InputError of the block as a mistake, and put `prefix` before all that it has."""
    outer, found = _found.get(), list[str]()
    token = _found.set(found)
    try:
        yield
    except InputError as error:
        found += str(error).split("\n")
    finally:
        _found.reset(token)
        if outer is not None:
            outer += [prefix + line for line in found]
    if outer is None:
        mistake(*(prefix + line for line in found))
