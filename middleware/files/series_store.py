"""What the formats of a series have in common: its modes, its times, and the fields that each step has."""

import errno
import os
import shutil
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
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
        self._has_appended = False
        self._is_tidy = False
        """Whether the files are known to have just the steps of `times`."""

    def open(self, mode: str | None) -> None:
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
            if self.options[key] and self.options[key] != earlier[key]:
                values = "" if key == "coords" else f" ({earlier[key]}, not {self.options[key]})"
                raise ValueError(
                    f"{self.path!r} was written with other {key}{values}; pass the same, or mode='w'"
                )
        self.options = earlier | {"attrs": earlier["attrs"] | self.options["attrs"]}

    def description(self, variables: Mapping[str, Variable]) -> dict[str, Any]:
        return FORMAT.stamped(**self.options, fields=variables)

    def prepare(self, time: float, variables: dict[str, Variable]) -> Any:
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
        if self._has_appended and time <= self.times[-1]:
            raise ValueError(
                f"time={time!r}: times must increase, and {self.path!r} is at {self.times[-1]!r}"
            )
        if not self._is_tidy:
            self._keep_first(bisect_left(self.times, time))
        self._is_tidy = False
        return self._begin_step(variables)

    def commit(self, time: float, variables: dict[str, Variable]) -> None:
        self._publish(time, variables)
        self.times.append(time)
        self.variables, self._has_appended, self._is_tidy = variables, True, True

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


def is_unused(folder: str, draft: str) -> bool:
    """Whether it is missing, or has at most the `draft` of its first file."""
    if os.path.isfile(folder):
        raise ValueError(f"{folder!r} is a file")
    return not os.path.exists(folder) or set(os.listdir(folder)) <= {draft}


def clear(folder: str, *but: str) -> None:
    for entry in list(os.scandir(folder)):
        if entry.name not in but:
            shutil.rmtree(entry) if entry.is_dir(follow_symlinks=False) else os.unlink(entry)
