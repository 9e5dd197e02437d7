"""The simulated GPU's memory, and the library's own kernel source compiled for the CPU."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from middleware.gpu.launches import kernel_source

HERE = Path(__file__).parent
BUILT = HERE.parents[2] / "build" / "simulated-gpu"
PART_BYTES = 1 << 28  # the arena has a part for the device and one for pinned memory
ALIGNMENT = 256
GARBAGE = 0xA5


def compiled_library():
    sources = kernel_source() + (HERE / "shim.h").read_text() + (HERE / "machine.cpp").read_text()
    library = BUILT / f"{hashlib.sha256(sources.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        compiler = [
            os.environ.get("CXX", "c++"),
            "-std=c++17",
            "-O1",
            "-fPIC",
            "-fno-exceptions",
            "-Wall",
            "-Wno-unknown-pragmas",
        ]
        with tempfile.TemporaryDirectory(dir=BUILT) as folder:
            Path(folder, "kernel.cpp").write_text(kernel_source())
            for arguments in (
                [
                    "-fsanitize=thread",
                    "-fno-strict-aliasing",
                    "-include",
                    HERE / "shim.h",
                    "-c",
                    "kernel.cpp",
                ],
                ["-shared", "-Wl,-Bsymbolic", "kernel.o", HERE / "machine.cpp", "-o", "new.so"],
            ):
                subprocess.run([*compiler, *arguments], cwd=folder, check=True)
            Path(folder, "new.so").replace(library)  # other ranks may be doing the same
    return ctypes.CDLL(str(library))


@ctypes.CFUNCTYPE(ctypes.c_uint16, ctypes.c_uint16, ctypes.c_uint16)
def add_halves(a, b):
    return int((np.uint16(a).view(np.float16) + np.uint16(b).view(np.float16)).view(np.uint16))


@ctypes.CFUNCTYPE(ctypes.c_uint16, ctypes.c_uint16, ctypes.c_longlong)
def scale_half(a, weight):
    return int((np.uint16(a).view(np.float16) * weight).view(np.uint16))


class Machine:
    """Device pages are unreadable except while the device works, so a host access ends the process."""

    def __init__(self):
        self._library = library = compiled_library()
        library.open_arena.restype, library.launch.restype = ctypes.c_size_t, ctypes.c_char_p
        library.set_reachable.argtypes = library.set_allocated.argtypes = [ctypes.c_size_t] * 2 + [
            ctypes.c_bool
        ]
        library.launch.argtypes = [ctypes.c_uint, ctypes.c_uint, ctypes.c_size_t, ctypes.c_longlong]
        self._start = library.open_arena(ctypes.c_size_t(2 * PART_BYTES), add_halves, scale_half)
        self._used = {False: 0, True: 0}
        self._visitors = 0
        library.set_reachable(self._start, PART_BYTES, False)

    @contextmanager
    def reachable(self):
        self._visitors += 1
        if self._visitors == 1:
            self._library.set_reachable(self._start, PART_BYTES, True)
        try:
            yield
        finally:
            self._visitors -= 1
            if not self._visitors:
                self._library.set_reachable(self._start, PART_BYTES, False)

    def allocate(self, nbytes, pinned):
        """An address is never used twice, so that a stale one is always noticed."""
        address = self._start + PART_BYTES * pinned + self._used[pinned] + ALIGNMENT
        self._used[pinned] += (nbytes // ALIGNMENT + 2) * ALIGNMENT
        if self._used[pinned] > PART_BYTES:
            raise MemoryError("the simulated GPU is full")
        self._library.set_allocated(address, nbytes, True)
        with self.reachable():
            ctypes.memset(address, GARBAGE, nbytes)
        return address

    def free(self, address, nbytes):
        self._library.set_allocated(address, nbytes, False)

    def launch(self, blocks, threads, table, count):
        if fault := self._library.launch(blocks, threads, table, count):
            raise RuntimeError(f"the kernel made {fault.decode()}")


machine = cache(Machine)
