"""Run by test_jobs.py, as JAX is too slow to load in every job. The oracle is JAX on the serial program."""

import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from mpi4py import MPI

import middleware as mw
import middleware.jax as mj
from middleware.compat import jax_lowering
from middleware.requests.settings import settings
from support.framework_cases import *  # noqa: F403
from support.framework_cases import LEFT, RIGHT, close, equal
from support.gpu import cupy as stand_in
from support.gpu.torch import Tensor
from support.random_programs import (
    RANK,
    SIZE,
    STEPS,
    WORLD,
    Parallel,
    likes,
    point_of,
    random_program,
    serial_loss,
)

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)
pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
FAILURES = jax.errors.JaxRuntimeError, ValueError  # the second, once a function is compiled
SEEDS = range(int(os.environ.get("FRAMEWORK_SEEDS", 4)))


def scan(step, state, length=STEPS):
    return jax.lax.scan(lambda state, _: (step(state), None), state, length=length)[0]


def wrap(name, function, state):
    if name == "while":
        step = lambda pair: (pair[0] + 1, function(pair[1]))  # noqa: E731
        return jax.lax.while_loop(lambda pair: pair[0] < STEPS, step, (0, state))[1]
    if name == "cond":
        return jax.lax.cond(state[0][0] < 1e9, function, lambda same: same, state)
    if name == "scan":
        return scan(function, state)
    return {"jit": jax.jit, "checkpoint": jax.checkpoint, "call": lambda same: same}[name](function)(state)


WRAPPERS = [("scan",), ("scan",), ("cond",), ("checkpoint",), ("call", "jit", "checkpoint", "cond")]


def both_losses(seed, wrappers=WRAPPERS):
    program, (point, direction, used) = random_program(np.random.default_rng(seed), wrappers), point_of(seed)
    ours = partial(Parallel(mj, jnp, wrap, likes()).loss, program, used)
    return ours, partial(serial_loss, jnp, program, used), point, direction


def summed(value):
    return WORLD.allreduce(np.asarray(value))


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_of_random_programs(seed):
    ours, serial, point, _ = both_losses(seed)
    value, gradient = jax.value_and_grad(serial)(point)
    found = jax.jit(jax.value_and_grad(ours))(point[:, RANK])
    close(found[1], gradient[:, RANK])
    close(summed(found[0]), value)


@pytest.mark.parametrize("seed", SEEDS)
def test_tangents_of_random_programs(seed):
    ours, serial, point, direction = both_losses(100 + seed, [*WRAPPERS, ("while", "scan")])
    directions = np.stack([direction, direction**2])

    def slopes(loss, x, directions):
        return jax.vmap(lambda each: jax.jvp(loss, (x,), (each,))[1])(directions)

    found = jax.jit(partial(slopes, ours))(point[:, RANK], directions[:, :, RANK])
    close(summed(found), slopes(serial, point, directions))


@pytest.mark.parametrize("seed", SEEDS)
def test_second_derivatives_of_random_programs(seed):
    ours, serial, point, direction = both_losses(200 + seed)

    def curvature(loss, x, dx):
        if seed % 2:
            return jax.jvp(jax.grad(loss), (x,), (dx,))[1]
        return jax.grad(lambda x: jnp.vdot(jax.grad(loss)(x), dx))(x)

    found = jax.jit(partial(curvature, ours))(point[:, RANK], direction[:, RANK])
    close(found, curvature(serial, point, direction)[:, RANK])


@pytest.fixture
def f():
    return SimpleNamespace(
        functions=mj,
        example="sea_floor --size=24 --iterations=40",
        tensor=jnp.asarray,
        array=np.asarray,
        compile=jax.jit,
        vmap=jax.vmap,
        vjp=lambda function, point, adjoint: jax.jit(lambda x, y: jax.vjp(function, x)[1](y)[0])(
            point, adjoint
        ),
        jvp=lambda function, point, tangent: jax.jvp(function, (point,), (tangent,))[1],
    )


@pytest.mark.parametrize("around", ["call", "jit", "cond", "checkpoint"])
def test_a_call_whose_input_never_changes_on_one_rank_stays_in_its_loop(around):
    def loss(p):
        def step(state):
            (x,) = state
            return (x + wrap(around, lambda sent: (mj.allreduce(sent[0]),), (x if RANK else p,))[0],)

        return (scan(step, (p,), 3)[0] ** 2).sum()

    def serial(p):
        x = p
        for _ in range(3):
            x = x + p[0] + x[1:].sum()
        return (x**2).sum()

    value, gradient = jax.value_and_grad(serial)(jnp.ones(SIZE))
    for function in loss, jax.checkpoint(loss):
        found = jax.value_and_grad(function)(jnp.ones(1))
        close(found[1], gradient[RANK])
        close(summed(found[0]), value)


def test_a_checkpoint_that_is_dead_on_one_rank_still_communicates():
    def loss(x):
        received = jax.checkpoint(lambda: mj.allreduce(jnp.ones(())))()
        return x * (received if RANK else 1)

    assert jax.jit(jax.grad(loss))(1.0) == (SIZE if RANK else 1)
    assert mj.allreduce(RANK) == sum(range(SIZE))


@pytest.mark.skipif(SIZE != 2, reason="each rank must hear from the other")
@pytest.mark.parametrize("name", ["reflect", "allreduce"])
def test_an_input_that_is_constant_on_one_rank_raises_and_join_mends_it(name):
    u = mw.zeros(2 * SIZE, shadow=1, periodic=True)
    call = partial(mj.reflect, like=u) if name == "reflect" else mj.allreduce

    def loss(constant, x):
        return call(x if RANK else constant(x)).sum()

    with pytest.raises(FAILURES, match=r"pass join\(input, parameters\)"):
        jax.jit(jax.grad(partial(loss, jnp.zeros_like)))(np.ones(4)).block_until_ready()
    found = jax.jit(jax.grad(partial(loss, lambda x: mj.join(jnp.zeros(4), x))))(np.ones(4))
    equal(found, RANK * np.array({"reflect": [0, 2, 2, 0], "allreduce": 2}[name]))


@pytest.mark.skipif(SIZE != 2, reason="each rank must hear from the other")
def test_a_sendrecv_whose_input_is_constant_on_one_rank_raises_and_join_mends_it():
    comm = mw.Comm(WORLD.Dup())

    def gradient(constant):
        def loss(x):
            return mj.sendrecv(x if RANK else constant(x), LEFT, RIGHT, comm=comm).sum()

        return np.asarray(jax.jit(jax.grad(loss))(np.ones(4)))

    equal(gradient(partial(mj.join, jnp.zeros(4))), RANK)
    with pytest.raises(FAILURES, match=r"pass join\(input, parameters\)"):
        for _ in range(2):  # rank 0 meets the adjoint only in its next step
            gradient(jnp.zeros_like)
    comm.Free()


@pytest.mark.skipif(SIZE != 2, reason="one rank is plain MPI")
def test_the_other_end_of_sendrecv_may_be_plain_mpi():
    x, seen = np.arange(3.0), np.empty(3)
    if RANK == 0:
        gradient = jax.grad(lambda x: (mj.sendrecv(x, 1, 1, tag=7) ** 2).sum())
        equal(jax.jit(gradient)(x), 18 * x)
    else:
        for _ in "forward", "backward":
            WORLD.Recv(seen, 0)
            WORLD.Send(3 * seen, 0, 7)


def test_a_checkpoint_saves_only_the_shadows():
    u = mw.zeros((40 * SIZE, 40), shadow=1, periodic=True)

    def step(x):
        padded = mj.reflect(jnp.pad(x, 1), u)
        return jnp.sin(padded[2:, 1:-1] * padded[1:-1, :-2])

    x, run = jnp.asarray(np.random.default_rng(RANK).random((40, 40))), partial(scan, step, length=20)
    plain, saving = (jax.vjp(function, x)[1] for function in (run, jax.checkpoint(run)))
    close(saving(x)[0], plain(x)[0])
    assert sum(each.size for each in jax.tree.leaves(saving)) <= 40 * 40 + 20 * (4 * 42 + 2)


def test_a_loop_may_end_by_a_reduction_and_a_rule_may_communicate():
    def goes_on(x):
        return mj.allreduce(x, MPI.MAX) < 100

    assert jax.jit(partial(jax.lax.while_loop, goes_on, lambda x: 2 * x))(1 + (RANK == 0)) == 64 << (
        RANK == 0
    )
    shared = jax.custom_vjp(lambda x: x)
    shared.defvjp(lambda x: (x, None), lambda _, adjoint: (mj.allreduce(adjoint),))
    assert jax.jit(jax.grad(lambda x: scan(shared, x)))(1.0) == SIZE**STEPS


@pytest.mark.parametrize("in_test", [False, True])
def test_each_loop_of_a_batch_ends_by_its_own_condition(in_test):
    def loop(x):
        def goes_on(state):
            return (mj.allreduce(state[1], MPI.MAX) if in_test else state[1]).sum() < 20

        return jax.lax.while_loop(goes_on, lambda s: (s[0] + 1, 2 * mj.allreduce(s[1], MPI.MIN)), (0, x))

    steps, ends = jax.vmap(jax.vmap(loop))(np.array([[[1.0, 0], [4, 4]], [[30, 0], [1, 2]]]))
    equal(steps, [[5, 2], [0, 3]])
    equal(ends, [[[32, 0], [16, 16]], [[30, 0], [8, 16]]])


def test_reflect_has_a_linear_transpose():
    u = mw.zeros(2 * SIZE, shadow=1, periodic=True)
    equal(jax.linear_transpose(partial(mj.reflect, like=u), jnp.ones(4))(jnp.ones(4))[0], [0, 2, 2, 0])


def test_cells_that_share_a_byte_are_exchanged():
    found = jax.jit(partial(mj.sendrecv, dest=RIGHT, source=LEFT))(jnp.full(3, -RANK, jnp.int4))
    assert found.dtype == jnp.int4 and found.tolist() == [-LEFT] * 3


def test_a_compiled_loop_runs_no_python():
    u = mw.zeros((4 * SIZE, 4), shadow=1, periodic=(True, False))

    def step(value, x):
        narrow = [x.astype(each) for each in (jnp.float16, jnp.bfloat16, jnp.float8_e5m2)]
        fields = mj.reduce_shadow(mj.reflect([x, *narrow], u, wall=mw.Dirichlet(value)), u)
        fields = mj.allreduce([*fields, x > 0, jnp.tile(x, (100, 1))])
        fields += [mj.allreduce(x, op) for op in (MPI.MAX, MPI.MIN)] + [mj.allreduce(x + 0j, MPI.PROD).real]
        return jnp.sin(mj.sendrecv(sum(each[:6].astype(float) for each in fields), RIGHT, LEFT))

    def loss(x, value):
        return scan(partial(step, value), x).sum()

    run, arguments, calls = jax.jit(jax.grad(loss, (0, 1))), (jnp.ones((6, 6)), jnp.ones(())), []
    for _ in range(2):
        jax.block_until_ready(run(*arguments))
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code) if event == "call" else None)
    try:
        run(*arguments)[0].block_until_ready()
    finally:
        sys.setprofile(None)
    assert not [each for each in calls if "middleware" in Path(each.co_filename).parts[-3:]]
    assert not [each for each in calls if each.co_name == "cache_miss"]


def test_programs_keep_their_order_and_a_barrier_waits_for_them():
    """On rank 0 the first has to wait for its input, so Python goes on without it."""
    slow, large = jax.jit(lambda a: (a @ a)[0, :1] * 0), jnp.ones((700, 700))
    shift = jax.jit(partial(mj.sendrecv, dest=RIGHT, source=LEFT))
    for way in shift, partial(mj.sendrecv, dest=RIGHT, source=LEFT), None:
        ready = jnp.ones(1).block_until_ready()
        first = shift(ready * 0 if RANK else slow(large))
        if way is None:
            jax.effects_barrier()
        assert (way(ready) if way else WORLD.sendrecv(1, RIGHT, source=LEFT)) == 1 and first == 0


def test_calls_keep_their_places_among_ordered_callbacks():
    """On rank 0 the first has to wait for its input, so XLA would take the second first."""
    large = jnp.ones((500, 500))

    def by_hand(x):
        return io_callback(lambda x: WORLD.sendrecv(np.asarray(x), RIGHT, source=LEFT), x, x, ordered=True)

    def shift(x):
        return mj.sendrecv(x, RIGHT, LEFT)

    def both(first, second, large):
        slow, ready = (large @ large)[0, :1] * 0, jnp.zeros(1)
        return first(ready if RANK else slow), second(1 + (slow if RANK else ready))

    for pair in (by_hand, shift), (partial(scan, shift), partial(scan, by_hand)):
        equal(jax.jit(partial(both, *pair))(large), [[0], [1]])
        equal(both(*map(jax.jit, pair), large), [[0], [1]])


@pytest.mark.skipif(SIZE != 2, reason="one rank is late")
def test_a_timeout_in_a_program_lets_go_of_its_buffers(monkeypatch):
    u = mw.zeros(2 * SIZE, shadow=1, periodic=True)
    run = jax.jit(partial(mj.reflect, like=u))
    run(np.ones(4)).block_until_ready()
    if RANK == 0:
        with monkeypatch.context() as patch, pytest.raises(FAILURES, match="TimeoutError"):
            patch.setitem(vars(settings()), "timeout", 0.2)
            run(np.ones(4)).block_until_ready()
    WORLD.Barrier()
    if RANK == 1:
        equal(run(np.ones(4)), 1)
    equal(run(np.full(4, RANK * 1.0)), [LEFT, RANK, RANK, RIGHT])


def test_a_handler_that_is_rejected_leaves_the_callback(monkeypatch, request):
    monkeypatch.setattr(mj, "_TARGET", "rejected")
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_: None)
    mj._has_handler.cache_clear()
    request.addfinalizer(mj._has_handler.cache_clear)
    ours, serial, point, _ = both_losses(0)
    with pytest.warns(RuntimeWarning, match="rejects the compiled handler"):
        found = jax.jit(jax.grad(ours))(point[:, RANK])
    close(found, jax.grad(serial)(point)[:, RANK])


def test_the_way_of_a_gpu_gives_the_same_on_the_stand_in(monkeypatch):
    """XLA's buffer callback runs on the CPU, and its buffers are copied to the stand-in and back."""
    monkeypatch.setitem(sys.modules, "cupy", stand_in)
    stream, upload, call = stand_in.cuda.Stream(), stand_in.asarray, jax_lowering.buffer_call
    monkeypatch.setattr(stand_in.cuda, "ExternalStream", lambda *_: stream, raising=False)
    monkeypatch.setattr(
        stand_in, "asarray", lambda a, **how: a.array if isinstance(a, Tensor) else upload(a, **how)
    )

    def on_stand_in(function, _, *sides):
        with stream:
            operands, results = ([Tensor(upload(np.asarray(each))) for each in side] for side in sides)
        function(SimpleNamespace(stream=stream.ptr), operands, results)
        with stream:
            for buffer, result in zip(sides[1], results, strict=True):
                np.asarray(buffer)[...] = result.array.get()

    def on_cpu(context, _, operands, in_place, function):
        return call(context, "cpu", operands, in_place, partial(on_stand_in, function))

    u, x = mw.zeros(3 * SIZE, shadow=1), np.arange(5.0) + RANK

    def gradient():
        def loss(x):
            y = mj.reflect(jnp.sin(x), u, wall=mw.Dirichlet(x[1]))
            return (mj.allreduce(mj.sendrecv(mj.gmove(x, y, u, u[::-1]), RIGHT, LEFT) * y) ** 2).sum()

        return jax.jit(jax.grad(loss))

    assert (
        "xla_buffer_python_gpu_callback" in gradient().trace(x).lower(lowering_platforms=("cuda",)).as_text()
    )
    expected, launches = np.asarray(gradient()(x)), stand_in.RawKernel.launches
    monkeypatch.setattr(jax_lowering, "buffer_call", on_cpu)
    monkeypatch.setattr(mj, "_has_handler", lambda: False)
    monkeypatch.setattr(mj, "_lower_to_callback", mj._lower_for_cuda)
    close(gradient()(x), expected)
    assert stand_in.RawKernel.launches > launches
