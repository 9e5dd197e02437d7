"""Dirichlet and Neumann walls, staggered axes and seams on random layouts, in every form of call."""

import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from middleware.requests.settings import settings
from support.boundaries import Field, random_fields

pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
WORLD = MPI.COMM_WORLD
equal = np.testing.assert_array_equal
ROUNDS = [(1, 25), (2, 25), (3, 8)]


def blocking(u, options):
    u.reflect(**options)


def asynchronous(u, options):
    mw.reflect(u, **options, async_id=1)
    mw.wait_async(1)


def persistent(u, options):
    with mw.reflect_init(u, **options) as request:
        request.Start()
        request.Wait()


def partitioned(u, options):
    with mw.partitioned_reflect_init(u, 3, u.ndim - 1, **options) as request:
        request.Start()
        request.Pready_list([2, 0, 1])
        request.Wait()


def checked(u, options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(settings()), "check", True)
        mw.reflect(u, **options, width=u.shadow)


@pytest.mark.parametrize(("ndim", "rounds"), ROUNDS)
def test_every_form_equals_the_model(ndim, rounds):
    rng, forms = np.random.default_rng([ndim, WORLD.size]), [asynchronous, persistent, partitioned, checked]
    for turn in range(rounds):
        field, other = random_fields(
            rng, ndim, dtype=rng.choice(["f8", "f8", "f4", "i4", "c16", ">f8", "g", "f2"])
        )
        options = field.options()
        for form in blocking, blocking, forms[turn % len(forms)]:
            field.whole += 1
            field.array.padded = field.filled()
            form(field.array, options)
            equal(field.array.padded, field.reflected(), f"{form.__name__} {field.array} {options}")
            equal(other.array.padded, other.filled())


def total(*pairs):
    return WORLD.allreduce(sum(np.vdot(a, b) for a, b in pairs))


def linear_part(fields, options, **filling):
    """What a reflect of the first does to the padded arrays of both, less what it does to zeros."""
    results = []
    for scale in 1, 0:
        for each in fields:
            each.array.padded = scale * each.filled(**filling)
        fields[0].array.reflect(**options)
        results.append([each.array.padded.copy() for each in fields])
    return [ones - zeros for ones, zeros in zip(*results, strict=True)]


@pytest.mark.parametrize(("ndim", "rounds"), ROUNDS)
def test_reduce_shadow_is_the_transpose(ndim, rounds):
    rng, own = np.random.default_rng([ndim, WORLD.size, 1]), np.random.default_rng(WORLD.rank)
    for turn in range(rounds):
        fields = field, _ = random_fields(rng, ndim, dtype=rng.choice(["f8", "i8", ">f8"]))
        options = field.options()
        weights = [own.integers(9, size=each.array.padded.shape) for each in fields]
        images = linear_part(fields, options, ghosts=0)
        for each, weight in zip(fields, weights, strict=True):
            each.array.padded = weight
        if turn % 2:
            field.array.reduce_shadow(**options)
        else:
            with mw.reduce_shadow_init(field.array, **options) as request:
                request.Start()
                request.Wait()
        sums = [(each.filled(ghosts=0), each.array.padded) for each in fields]
        assert total(*zip(images, weights, strict=True)) == total(*sums), f"{field.array} {options}"
        for each, weight in zip(fields, weights, strict=True):
            is_ghost = each.filled(0 * each.whole, 1) == 1
            equal(each.array.padded[is_ghost], weight[is_ghost])


@pytest.mark.parametrize("operation", ["reflect", "reduce_shadow"])
@pytest.mark.parametrize(("ndim", "rounds"), [(1, 8), (2, 12), (3, 3)])
def test_tangents_are_the_linear_part_and_the_tape_is_its_transpose(operation, ndim, rounds):
    rng, own = np.random.default_rng([ndim, WORLD.size, 2]), np.random.default_rng(WORLD.rank)
    for turn in range(rounds):
        fields = field, other = random_fields(rng, ndim)
        options, async_id = field.options(), [None, 1][turn % 2]
        tangent, tape = mw.Tangent(mode=["bundled", "shadow"][turn // 2 % 2]), mw.Tape()
        pushed, pulled = ([owner.active(each.array) for each in fields] for owner in (tangent, tape))
        for each, active in zip(fields, pushed, strict=True):
            active.tangent = each.filled()
        getattr(tangent, operation)(pushed[0], **options, async_id=async_id)
        mw.wait_async(1)
        if operation == "reflect":
            equal(field.array.padded, field.reflected())
            equal(pushed[0].tangent.padded, linear_part(fields, options)[0])
        getattr(tape, operation)(pulled[0], **options, async_id=async_id)
        mw.wait_async(1)
        seeds = [own.integers(9, size=each.array.padded.shape) for each in fields]
        pulled[0].adjoint, pulled[1].adjoint = seeds
        tape.reverse()
        forward = total(*((active.tangent.padded, seed) for active, seed in zip(pushed, seeds, strict=True)))
        back = total((field.filled(), pulled[0].adjoint.padded), (other.filled(), pulled[1].adjoint.padded))
        assert forward == back, f"{field.array} {options}"


def test_several_fields_each_have_their_own_options():
    rng = np.random.default_rng(WORLD.size)
    for _ in range(8):
        fields = [Field(rng, 2, dtype) for dtype in ("f8", "i2", "f4")]
        for field in fields:
            u, options, field.orthogonal = field.array, field.options(), False
            field.array = mw.Array(
                u.template, u.shadow, u.padded, periodic=field.periodic, wall=options["wall"]
            )
            field.add_seams(rng, [field])
        seams = [seam for field in fields for seam in field.options()["seams"]]
        for _ in range(2):
            for field in fields:
                field.whole += 1
                field.array.padded = field.filled()
            mw.reflect(*(field.array for field in fields), seams=seams)
            for field in fields:
                equal(field.array.padded, field.reflected())
