"""What the formats of a series have in common: its modes, its times, and the fields that each step has."""

import errno
import os
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import inf
from typing import Any

from .disk import not_ours
from .documents import Format, interpreting
from .fields import Field
from .series_axes import Axes, Variable
from .stretches import Stretch

FORMAT = Format("middleware series", 1)


class Store(ABC):
    """Every rank has one, for `check` and `stretches`. Only that of the first knows what is in the files."""

    def __init__(self, path: str, axes: Axes) -> None:
        self.path, self.axes = path, axes
        self.times: list[float] = []
        self.variables: dict[str, Variable] = {}
        self.options = axes.described()
        self._is_tidy = False
        """Whether the files are known to have just the steps of `times`."""
        self._droppable: set[float] = set()
        """The times that an append may drop: those of the run that it continues, and of its own failures."""
        self._kept_until = -inf

    def open(self, mode: str | None) -> None:
        self._read(mode)
        self._droppable = set(self.times)

    def _read(self, mode: str | None) -> None:
        self.times, self.variables, self.options, self._is_tidy = [], {}, self.axes.described(), False
        try:
            description = self._find(mode)
        except ValueError as error:
            if mode == "a":
                raise
            raise not_ours(self.path, "a series", error) from None
        if description is not None and mode is None:
            raise OSError(
                errno.EEXIST, "The series exists; pass mode='a' to continue it, or 'w' to replace it"
            )
        if description and mode == "a":
            with interpreting(self.path):
                self.variables = {
                    name: Variable(tuple(dims), tuple(shape), dtype)
                    for name, (dims, shape, dtype) in description["fields"].items()
                }
                earlier = {key: description[key] for key in self.options}
        if not self.variables:
            return self._start_anew()
        self._keep_options(earlier)
        self._read_steps()

    def _keep_options(self, earlier: dict[str, Any]) -> None:
        for key in "dims", "spacing", "origin", "coords":
            if self.options[key] and not _is_same(key, self.options[key], earlier):
                values = "" if key == "coords" else f" ({earlier[key]}, not {self.options[key]})"
                raise ValueError(
                    f"{self.path!r} was written with other {key}{values}; pass the same, or mode='w'"
                )
        attrs = earlier["attrs"]
        for key, value in self.options["attrs"].items():
            adds = isinstance(value, dict) and isinstance(attrs.get(key), dict)
            attrs[key] = attrs[key] | value if adds else value
        self.options = earlier

    def description(self, variables: Mapping[str, Variable]) -> dict[str, Any]:
        return FORMAT.stamped(**self.options, fields=variables)

    def prepare(self, time: float, variables: dict[str, Variable]) -> Any:
        if not self._is_as_left():  # another Series, or an editor, has been at the files
            self._read("a")
            self._kept_until = max(set(self.times) - self._droppable, default=-inf)
        if self.variables and variables.keys() != self.variables.keys():
            raise ValueError(
                f"{self.path!r} has the fields {sorted(self.variables)}, not {sorted(variables)}; "
                "give the same at every step, and others a series of their own"
            )
        for name, variable in self.variables.items():
            if variable != variables[name]:
                raise ValueError(
                    f"{self.path!r} has {name!r} as {variable}, not {variables[name]}; keep it the same"
                )
        if time <= self._kept_until:
            raise ValueError(
                f"time={time!r}: times must increase, and {self.path!r} is at {self._kept_until!r}"
            )
        if not self._is_tidy:
            self._keep_first(bisect_left(self.times, time))
        self._is_tidy = False
        self._droppable.add(time)
        return self._begin_step(variables)

    def commit(self, time: float, variables: dict[str, Variable]) -> None:
        self._publish(time, variables)
        self.times.append(time)
        self.variables, self._is_tidy, self._kept_until, self._droppable = variables, True, time, set()

    @abstractmethod
    def check(self, fields: Mapping[str, Field], variables: Mapping[str, Variable]) -> None:
        """Raise if the format cannot hold them."""

    @abstractmethod
    def stretches(
        self, step: Any, fields: Mapping[str, Field], variables: Mapping[str, Variable]
    ) -> Iterator[Stretch]:
        """This rank's part of the step that `prepare` has returned. Collective."""

    @abstractmethod
    def _publish(self, time: float, variables: dict[str, Variable]) -> None:
        """Make the step visible at one stroke."""

    @abstractmethod
    def remove_strays(self) -> None:
        """Delete the files of steps that are not among `times`."""

    @abstractmethod
    def _find(self, mode: str | None) -> dict[str, Any] | None:
        """The `description` of what is there, or None. Raises ValueError if that is not ours."""

    @abstractmethod
    def _is_as_left(self) -> bool:
        """Whether the index is as this store has written it since `_find`. It takes constant time."""

    @abstractmethod
    def _start_anew(self) -> None: ...

    @abstractmethod
    def _read_steps(self) -> None: ...

    @abstractmethod
    def _keep_first(self, count: int) -> None:
        """Drop the later steps, and what a killed run has left."""

    @abstractmethod
    def _begin_step(self, variables: Mapping[str, Variable]) -> Any: ...


class NewStep:
    """The `Output` of an append."""

    def __init__(self, store: Store, time: float, variables: dict[str, Variable]) -> None:
        self._store, self._step, self._has_strays = store, (time, variables), False

    def prepare(self) -> Any:
        step = self._store.prepare(*self._step)
        self._has_strays = True
        return step

    def commit(self) -> None:
        self._has_strays = False  # even if this fails, the step may be visible
        self._store.commit(*self._step)

    def discard(self) -> None:
        if self._has_strays:
            with suppress(OSError):
                self._store.remove_strays()


def _is_same(key: str, given: Any, earlier: Mapping[str, Any]) -> bool:
    """A spacing or origin may spell out the default, or differ by rounding from what coordinates implied."""
    if key not in ("spacing", "origin") or not (earlier["spacing"] or earlier["origin"]):
        return bool(given == earlier[key])
    spacing = earlier["spacing"] or [1] * len(given)
    wanted = spacing if key == "spacing" else earlier["origin"] or [0] * len(given)
    return all(abs(a - b) <= 1e-9 * abs(step) for a, b, step in zip(given, wanted, spacing, strict=True))


def is_unused(folder: str, draft: str) -> bool:
    """Whether it is missing, or has at most the `draft` of its first file."""
    if os.path.isfile(folder):
        raise ValueError(f"{folder!r} is a file")
    return not os.path.exists(folder) or set(os.listdir(folder)) <= {draft}
