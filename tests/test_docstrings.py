"""Every public callable documents its parameters and has an example, and the examples run."""

import doctest
import inspect
import re

import numpy as np
import pytest

import middleware as mw
from middleware.testing import assert_array_equal

PARAMETERS = re.compile(r"^Parameters\n-+\n(.*?)(?=\n\n\w+\n-+$|\Z)", re.MULTILINE | re.DOTALL)
ENTRY = re.compile(r"^(\S.*?)(?: : .*)?\n {4}\S", re.MULTILINE)
EXAMPLE = re.compile(r"^Examples\n-+\n(.*\n)*?>>> ", re.MULTILINE)
MIRROR = re.compile(r"\b[Aa]s (in )?mpi4py's")


def methods_of(cls):
    """The public ones that this package defines, leaving out those inherited from mpi4py."""
    for name in dir(cls):
        owner, member = next(base for base in cls.__mro__ if name in vars(base)), getattr(cls, name, None)
        if owner.__module__.startswith("middleware.") and name[0] != "_" and inspect.isroutine(member):
            yield f"{cls.__name__}.{name}", member


def public_callables():
    """By name, all but the frameworks' functions. This starts MPI, so collection must not call it."""
    from middleware.arrays.sections import ArraySection
    from middleware.geometry.loops import Box
    from middleware.onesided.coarrays import Image

    found = {name: getattr(mw, name) for name in mw.__all__}
    for cls in [*filter(inspect.isclass, found.values()), ArraySection, Box, Image]:
        found.update(methods_of(cls))
    return found | {"assert_array_equal": assert_array_equal}


def framework_functions():
    """`middleware.jax` and `middleware.torch` both export these, which load without either framework."""
    from middleware.adjoint.functions import Functions

    return dict(methods_of(Functions))


def parameters_of(thing):
    signature = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)
    return [name for name in signature.parameters if name != "self"]


def mirrors_mpi4py(name, thing):
    """Whether it says so, and mpi4py does have that name with the same parameters."""
    from mpi4py import MPI

    owner, _, member = name.partition(".")
    native = MPI.Intracomm if owner in ("Comm", "Tape", "Tangent") and member else getattr(MPI, owner, None)
    if not MIRROR.search(thing.__doc__ or "") or native is None or (member and not hasattr(native, member)):
        return False
    if not member:  # mpi4py's classes have no signatures
        return issubclass(native, MPI.Request) and parameters_of(thing) == ["request"]
    return parameters_of(thing) == parameters_of(getattr(native, member))


def faults_of(name, thing):
    text, parameters = inspect.cleandoc(thing.__doc__ or ""), parameters_of(thing)
    if not text:
        return ["has no docstring"]
    if ("." in name and not parameters) or mirrors_mpi4py(name, thing):
        return []
    entries = ENTRY.findall(section[1]) if (section := PARAMETERS.search(text)) else []
    documented = [each.strip(" *") for entry in entries for each in entry.split(",")]
    return [
        *(f"does not document {each}" for each in parameters if each not in documented),
        *(f"documents {each}, which it does not take" for each in documented if each not in parameters),
        *([] if EXAMPLE.search(text) else ["has no example"]),
    ]


def run_examples(callables):
    """Each docstring once, in the same order on all ranks, up to the first failure."""
    from mpi4py import MPI

    for text, name in {thing.__doc__: name for name, thing in callables.items()}.items():
        test = doctest.DocTestParser().get_doctest(text, {"np": np, "MPI": MPI, "mw": mw}, name, None, None)
        try:
            doctest.DebugRunner(verbose=False).run(test)
        except doctest.DocTestFailure as failure:
            example = failure.example
            pytest.fail(f"{name}: {example.source.strip()} gave {failure.got!r}, not {example.want!r}")
        except doctest.UnexpectedException as failure:
            raise AssertionError(f"{name}: {failure.example.source.strip()} raised") from failure.exc_info[1]
        MPI.COMM_WORLD.Barrier()


@pytest.mark.mpi_ranks(1, 2)
def test_every_public_callable_documents_its_parameters_and_has_an_example():
    callables = public_callables() | framework_functions()
    faults = [f"{name} {fault}" for name, thing in callables.items() for fault in faults_of(name, thing)]
    assert not faults, "\n".join(faults)


@pytest.mark.mpi_ranks(1, 2)
def test_a_docstring_that_falls_short_is_noticed():
    def method(self, buf, extra):
        """As mpi4py's, which has no `extra`.

        Parameters
        ----------
        buf, gone : int
            Described.
        extra : int
        """

    faults = ["does not document extra", "documents gone, which it does not take", "has no example"]
    assert faults_of("Comm.Send", method) == faults


@pytest.mark.mpi_ranks(1, 2, 3)
def test_the_examples_run(mpi_tmp_path, monkeypatch):
    monkeypatch.chdir(mpi_tmp_path)
    run_examples(public_callables())


@pytest.mark.frameworks
@pytest.mark.mpi_ranks(2)
def test_the_examples_of_the_frameworks_run():
    functions = framework_functions()
    for framework in "jax", "torch":
        pytest.importorskip(framework)
        exported = pytest.importorskip(f"middleware.{framework}").__all__
        assert {f"Functions.{name}" for name in exported} == set(functions)
    run_examples(functions)
