"""MPI errors that say what went wrong and how to mend it."""

from mpi4py import MPI


class Error(MPI.Exception):
    """An `MPI.Exception` of a standard error class, with a message of our own.

    It never calls MPI, so it can be raised and read after `Finalize`.
    """

    def __init__(self, error_class: int, message: str) -> None:
        super().__init__(error_class)
        self.args = (error_class, message)

    def __str__(self) -> str:
        return str(self.args[1])

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.args!r}"

    def Get_error_class(self) -> int:
        return int(self.args[0])

    def Get_error_string(self) -> str:
        return str(self)


class ArgumentError(Error, ValueError):
    """A bad value for which a program written for mpi4py expects an `MPI.Exception`."""


class CallbackError(Error):
    """The user's code failed inside a request. Its exception is the `__cause__`."""


def error_class_of(error: BaseException) -> int:
    return error.Get_error_class() if isinstance(error, MPI.Exception) else MPI.ERR_OTHER


def callback_error(name: str, cause: BaseException) -> CallbackError:
    error = CallbackError(error_class_of(cause), f"{name} raised {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
