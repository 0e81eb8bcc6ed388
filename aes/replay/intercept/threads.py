"""Carries the current tape into threads and pools, which do not inherit context variables."""

import functools
from collections.abc import Callable
from contextvars import Context
from typing import Any

from aes.replay.current import TRACK, Abort, on

_UNSET: Any = object()


def _carried(function: Callable[..., Any]) -> Callable[..., Any]:
    track = TRACK.get()

    def carried(*args: Any, **kwargs: Any) -> Any:
        with on(track):
            return function(*args, **kwargs)

    return carried


def _in_trial() -> bool:
    return TRACK.get(_UNSET) is not _UNSET


def patch_threads(threading: Any) -> None:
    real = threading.Thread.start

    @functools.wraps(real)
    def start(thread: Any) -> None:
        if _in_trial():
            run = _carried(thread.run)

            def quietly() -> None:
                try:
                    run()
                except Abort:
                    pass  # The tape has the reason, and the report gives it.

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


def patch_pool(module: Any) -> None:
    def carrying(real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def method(pool: Any, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return real(pool, _carried(func) if _in_trial() else func, *args, **kwargs)

        return method

    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        setattr(module.ThreadPool, name, carrying(getattr(module.ThreadPool, name)))
