"""Carries the current trial into threads and pools, which do not inherit context variables.

Only aes's own variables travel, known by the `aes_` in front of their names. Another library's would
change what the agent does: one that marks a running event loop, for instance, is false in a new thread.
"""

import functools
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any

from aes.capture.current import TAPE_CONTEXT, current
from aes.capture.hooks import seam
from aes.core.errors import Abort, Miss


def _carried(function: Callable[..., Any]) -> Callable[..., Any]:
    ours = [(variable, value) for variable, value in copy_context().items() if variable.name.startswith("aes_")]

    def carried(*args: Any, **kwargs: Any) -> Any:
        tokens = [variable.set(value) for variable, value in ours]
        try:
            return function(*args, **kwargs)
        finally:
            for token in tokens:
                token.var.reset(token)

    return carried


def _contained(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a thread that serves other trials too, and that anything but an `Exception` would end."""
    carried = _carried(function)

    def contained(*args: Any, **kwargs: Any) -> Any:
        try:
            return carried(*args, **kwargs)
        except Abort as abort:
            raise Miss(*abort.args) from None

    return contained


def _in_trial() -> bool:
    return TAPE_CONTEXT in copy_context()


def patch_threads(threading: Any) -> None:
    real = threading.Thread.start

    @functools.wraps(real)
    def start(thread: Any) -> None:
        if _in_trial() and thread.ident is None:
            run = _carried(thread.run)
            track = current()

            def quietly() -> None:
                try:
                    run()
                except Abort:
                    pass  # The tape has the reason, and the report gives it.
                except Exception as error:
                    if track and not track.tape.is_stale:
                        track.tape.warn(f"A thread that the agent started ended with {type(error).__name__}.")
                    raise
                finally:
                    vars(thread).pop("run", None)  # A thread that is kept must not keep the tape.

            thread.run = quietly
        real(thread)

    threading.Thread.start = start


def patch_executor(module: Any) -> None:
    real = module.ThreadPoolExecutor.submit

    @functools.wraps(real)
    def submit(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not _in_trial():
            return real(pool, function, *args, **kwargs)
        # Workers that start now will serve other trials too, so they must not inherit this one.
        return Context().run(real, pool, _carried(function), *args, **kwargs)

    module.ThreadPoolExecutor.submit = submit
    future = seam(module, "_base").Future
    future.add_done_callback = _carrying(future.add_done_callback, "fn")


def patch_pool(module: Any) -> None:
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        setattr(module.ThreadPool, name, _carrying(seam(module.ThreadPool, name), "func"))


def _carrying(real: Callable[..., Any], first: str) -> Callable[..., Any]:
    """A method whose first argument, named `first`, is called later and in another thread."""

    @functools.wraps(real)
    def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _in_trial():
            args = (_contained(args[0] if args else kwargs.pop(first)), *args[1:])
        return real(owner, *args, **kwargs)

    return method
