"""Our JSON files, each of which says what format it has, and in which version."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .npy import require_regular


class Format(NamedTuple):
    name: str
    version: int

    def stamped(self, **content: object) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **content}

    def checked(self, document: Any, path: str) -> dict[str, Any]:
        if not isinstance(document, dict) or document.get("format") != self.name:
            raise ValueError(f"{path!r} does not say that it is a {self.name}")
        if not isinstance(version := document.get("version"), int | float) or version < 1:
            raise ValueError(f"{path!r} is damaged: its version is {version!r}, not a number from 1 on")
        if version > self.version:
            raise ValueError(
                f"{path!r} has format version {version!r}, and this release reads up to {self.version}; "
                "install a newer one"
            )
        return document


def read_json(path: str) -> Any:
    require_regular(path, os.stat(path).st_mode)
    with open(path, "rb") as file:
        try:
            return json.load(file)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path!r} is truncated, or is not JSON: {error}") from None


def json_bytes(document: object) -> bytes:
    return json.dumps(document, indent=1, allow_nan=False).encode() + b"\n"


@contextmanager
def interpreting(path: str) -> Iterator[None]:
    """For a block that takes a document apart, which someone may have edited."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, SyntaxError, OverflowError) as error:
        cause = f"it lacks {error}, or that is unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"{path!r} is damaged or cannot be read here: {cause}") from None
