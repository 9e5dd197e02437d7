"""Warns a program that sets `u.periodic` or `u.wall`, in the belief that halo calls will follow it."""

import logging
from functools import cache


class MistakenForOption:
    """It stays the program's own attribute, since a program may keep its options there and pass them."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, array: object, _: type | None = None) -> object:
        return self if array is None else self._own_attributes(array)[self._name]

    def __set__(self, array: object, value: object) -> None:
        _warn_once(self._name)
        vars(array)[self._name] = value

    def __delete__(self, array: object) -> None:
        del self._own_attributes(array)[self._name]

    def _own_attributes(self, array: object) -> dict[str, object]:
        if self._name not in vars(array):
            raise AttributeError(f"an array has no attribute {self._name!r}; {_remedy(self._name)}")
        return vars(array)


def _remedy(name: str) -> str:
    return f"pass {name}= to mw.zeros or mw.Array, or to each halo call"


@cache
def _warn_once(name: str) -> None:
    # Not `warnings.warn`, which would stop a correct program that runs with -W error.
    logging.getLogger("middleware").warning(
        "setting an array's .%s does not change its halos; %s", name, _remedy(name)
    )
