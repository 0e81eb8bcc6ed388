"""A trial's own stream of random numbers, behind the functions of the `random` module."""

import functools
import random
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any


class Chance:
    """The project's code draws from one generator, and each installed library from another.

    So a library that draws only when a call is really made, as for the wait before a retry, disturbs nothing.
    """

    def __init__(self, seed: str) -> None:
        self._seed = seed
        self._generators: dict[str, random.Random] = {}

    def generator_for(self, caller: dict[str, Any]) -> random.Random:
        """`caller` holds the globals of the code that draws."""
        is_library = "-packages" in str(caller.get("__file__"))
        package = str(caller.get("__name__")).partition(".")[0] if is_library else ""
        if package not in self._generators:
            self._generators.setdefault(package, random.Random(f"{self._seed} {package}"))
        return self._generators[package]

    def reseed(self, caller: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """As `random.seed`, after which a library's numbers repeat too."""
        own = self.generator_for(caller)
        own.seed(*args, **kwargs)
        self._seed = str(hash(own.getstate()[1]))
        self._generators = {package: each for package, each in self._generators.items() if each is own}


CHANCE: ContextVar[Chance | None] = ContextVar("aes_chance", default=None)


@functools.cache
def install() -> None:
    """Replace the module's functions, also where they were imported by name. This is never undone."""
    functions = {name: getattr(random, name) for name in random.__all__ if name.islower()}
    replacements = {id(real): _drawing(name, real) for name, real in functions.items()}
    for module in list(sys.modules.values()):
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}
        for name, value in list(names.items()):
            if id(value) in replacements:
                names[name] = replacements[id(value)]


def _drawing(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        chance = CHANCE.get()
        if chance is None:
            return real(*args, **kwargs)
        caller = sys._getframe(1).f_globals
        if name == "seed":
            return chance.reseed(caller, *args, **kwargs)
        return getattr(chance.generator_for(caller), name)(*args, **kwargs)

    # Like the method that it replaces, a partial takes no `self` when a class holds it.
    return functools.update_wrapper(functools.partial(draw), real)
