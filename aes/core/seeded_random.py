"""Gives each trial its own seeded random numbers, through the functions of the `random` module."""

import functools
import random
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from aes.core.imports import variables_of


class SeededRandom:
    """One trial's generators: one for the project's code, and one for each installed library.

    So a library that draws only in a live call, as for the wait before a retry, changes nobody else's numbers.
    """

    def __init__(self, seed: str) -> None:
        self._seed = seed
        self._generators: dict[str, random.Random] = {}

    def generator_for(self, caller: dict[str, Any]) -> random.Random:
        """Return the generator for the code whose globals are `caller`."""
        is_library = "-packages" in str(caller.get("__file__"))
        package = str(caller.get("__name__")).partition(".")[0] if is_library else ""
        if package not in self._generators:
            self._generators.setdefault(package, random.Random(f"{self._seed} {package}"))
        return self._generators[package]

    def reseed(self, caller: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Seed the caller's generator as `random.seed` does, and derive the others' seeds from it."""
        own = self.generator_for(caller)
        own.seed(*args, **kwargs)
        self._seed = str(hash(own.getstate()[1]))
        self._generators = {package: each for package, each in self._generators.items() if each is own}


SEEDED_RANDOM: ContextVar[SeededRandom | None] = ContextVar("aes_seeded_random", default=None)


@functools.cache
def install() -> None:
    """Replace the module's functions, also where they were imported by name. This is never undone."""
    functions = {name: getattr(random, name) for name in random.__all__ if name.islower()}
    replacements = {id(real): _seeded_version(name, real) for name, real in functions.items()}
    for names in map(variables_of, list(sys.modules.values())):
        for name, value in list(names.items()):
            if id(value) in replacements:
                names[name] = replacements[id(value)]


def _seeded_version(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        seeded = SEEDED_RANDOM.get()
        if seeded is None:
            return real(*args, **kwargs)
        caller = sys._getframe(1).f_globals
        if name == "seed":
            return seeded.reseed(caller, *args, **kwargs)
        return getattr(seeded.generator_for(caller), name)(*args, **kwargs)

    # Like the method that it replaces, a partial takes no `self` when a class holds it.
    return functools.update_wrapper(functools.partial(draw), real)
