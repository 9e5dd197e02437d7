import numpy as np
import pytest
from mpi4py import MPI

import middleware as mw
from support.derivatives import RANK, SIZE, check, mix
from support.halos import random_options
from support.layouts import random_case

pytestmark = pytest.mark.mpi_ranks(1, 3)


def run(request):
    request.Start()
    request.Wait()


def test_rounds_on_random_layouts():
    rng = np.random.default_rng(5)
    for seed in range(6):
        case = random_case(rng, SIZE)
        template, options = case.template(mw.Nodes()), random_options(rng, case)
        slabs, axis = int(rng.integers(1, 4)), int(rng.integers(len(template.shape)))

        def program(calls, u, v, options=options, slabs=slabs, axis=axis):
            with (
                calls.reduce_shadow_init(u, v, **options) as add,
                calls.reflect_init(v, u, **options) as fill,
            ):
                for request in add, add, fill, add:
                    run(request)
            with calls.partitioned_reflect_init(u, slabs, axis, **options) as halo:
                for _ in range(2):
                    halo.Start()
                    halo.Pready_list(np.random.default_rng(RANK).permutation(slabs))
                    halo.Wait()

        check(program, [mw.zeros(template, dtype, case.shadow) for dtype in (float, complex)], seed)


def test_work_in_between_and_waits_in_another_order_on_each_rank():
    flags = mw.zeros(4 * SIZE, bool, shadow=1)

    def program(calls, u, v, w, a, b):
        requests = [
            calls.reflect_init(flags, u, u, periodic=True),
            calls.reduce_shadow_init(w, periodic=True),
        ]
        requests += [calls.gmove_init(a, v[::-1]), calls.gmove_init(b, v[::-1])]
        with calls.gmove_init(v[1:], u[:-1]) as move:
            for _ in range(2):
                mw.Prequest.Startall(requests)
                mix(calls, w.local, u.local)
                for k in np.random.default_rng(RANK).permutation(4):
                    requests[k].Wait()
                mix(calls, u.local, w.local)
                run(move)

    check(program, [*(mw.zeros(4 * SIZE, shadow=1) for _ in range(3)), *np.zeros((2, 4 * SIZE))])


def test_seams_and_walls_with_slabs_that_are_written_up_to_their_pready():
    shape, wall = (4 * SIZE, 4), [mw.Dirichlet(2.0), mw.Neumann(1.0)]
    constant = mw.zeros(shape, shadow=1)

    def program(calls, u, v):
        seams = [mw.Seam(u.beyond(1, "hi"), v[::-1, :1], sign=-1)]
        with calls.partitioned_reflect_init(u, 2, wall=wall, seams=seams) as halo:
            halo.Start()
            for k, slab in enumerate(halo.slabs):
                mix(calls, u.local[slab], u.local[halo.slabs[1 - k]])
                halo.Pready(k)
            halo.Wait()
        seams += [mw.Seam(constant.beyond(0, "lo"), u[:1]), mw.Seam(v.beyond(0, "lo"), constant[:1])]
        with calls.reflect_init(constant, u, v, seams=seams) as halo:
            run(halo)

    check(program, [mw.zeros(shape, shadow=1) for _ in range(2)])


def test_a_request_outlasts_clear_and_is_refused_in_flight():
    tape = mw.Tape()
    u = tape.active(mw.zeros(2 * SIZE, shadow=1, periodic=True))
    halo = tape.reflect_init(u)
    run(halo)
    tape.clear()
    halo.Start()
    with pytest.raises(MPI.Exception, match="outstanding, such as reflect"):
        tape.reverse()
    halo.Free()
    u.adjoint.padded = 1
    tape.reverse()
    assert u.adjoint.padded.tolist() == [0, 2, 2, 0]


@pytest.mark.parametrize("kind", [mw.Tape, mw.Tangent])
def test_bad_arguments(kind):
    calls, plain = kind(), mw.zeros(2 * SIZE, shadow=1)
    u = calls.active(plain)
    for error, text, call in [
        (TypeError, "one or more", calls.reflect_init),
        (TypeError, "whole mw.Array", lambda: calls.reflect_init(u[1:])),
        (ValueError, "two different derivatives", lambda: calls.reflect_init(u, calls.active(plain))),
        (ValueError, "twice", lambda: calls.reduce_shadow_init(u, plain)),
        (ValueError, "another Tape or Tangent", lambda: kind().gmove_init(u, plain)),
        (ValueError, "another Tape or Tangent", lambda: kind().partitioned_reflect_init(u, 2)),
        (ValueError, "axis=1", lambda: calls.partitioned_reflect_init(u, 2, 1)),
    ]:
        with pytest.raises(error, match=text):
            call()
