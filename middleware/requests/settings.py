"""The `MIDDLEWARE_*` environment variables, read once, at first use."""

import math
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    shared_memory: bool
    gpu_aware_mpi: bool
    check: bool
    timeout: float | None


def _read_switch(name: str, default: bool) -> bool:
    text = os.environ.get(name, "").strip()
    if text not in ("", "0", "1"):
        raise ValueError(f"{name}={text!r}: set it to 0 or 1, or unset it")
    return text == "1" if text else default


def _read_seconds(name: str) -> float | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{name}={text!r}: set it to a positive number of seconds, such as 60, or unset it")
    return seconds


@cache
def settings() -> Settings:
    return Settings(
        shared_memory=_read_switch("MIDDLEWARE_SHARED_MEMORY", True),
        gpu_aware_mpi=_read_switch("MIDDLEWARE_GPU_AWARE_MPI", False),
        check=_read_switch("MIDDLEWARE_CHECK", False),
        timeout=_read_seconds("MIDDLEWARE_TIMEOUT"),
    )


def profile_settings() -> tuple[bool, Path | None]:
    """Whether to profile, and where the trace goes. Read apart from the others, as the API is loaded."""
    text = os.environ.get("MIDDLEWARE_TRACE", "").strip()
    trace = Path(text).absolute() if text else None
    if trace and (trace.suffix != ".json" or trace.is_dir() or not os.access(trace.parent, os.W_OK)):
        raise ValueError(
            f"MIDDLEWARE_TRACE={text!r}: name a .json file in a writable folder, such as trace.json"
        )
    return _read_switch("MIDDLEWARE_PROFILE", False) or bool(trace), trace
