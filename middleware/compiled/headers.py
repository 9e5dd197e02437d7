"""Where the header for compiled kernels is. Build scripts ask, so this must not start MPI."""

from pathlib import Path


def get_include() -> str:
    """The folder of `middleware.h`, and of `middleware.f90` for Fortran. Local; it does not start MPI.

    Examples
    --------
    >>> from pathlib import Path
    >>> Path(mw.get_include(), "middleware.h").exists()
    True
    """
    return str(Path(__file__).resolve().parents[1] / "include")
