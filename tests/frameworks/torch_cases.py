"""Run by test_jobs.py, as PyTorch is too slow to load in every job. It is also the serial oracle."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import product
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from mpi4py import MPI
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import middleware as mw
import middleware.torch as mt
from middleware.adjoint import recomputation
from support.framework_cases import *  # noqa: F403
from support.framework_cases import LEFT, RIGHT, close, equal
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

torch.set_default_dtype(torch.float64)
pytestmark = pytest.mark.mpi_ranks(1, 2, 3, 4)
two_ranks = pytest.mark.skipif(SIZE != 2, reason="each rank must hear from the other")
BACKEND = os.environ.get("FRAMEWORK_BACKEND", "aot_eager")  # inductor takes minutes to compile
SEEDS = range(int(os.environ.get("FRAMEWORK_SEEDS", 8)))


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=BACKEND, **options)


def tensor(array):
    if array.dtype.name in dir(ml_dtypes):
        return torch.tensor(array.astype(float)).to(getattr(torch, array.dtype.name))
    return torch.tensor(array)


def array(tensor):
    narrow = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    return tensor.float().numpy().astype(narrow) if narrow else tensor.numpy()


@pytest.fixture
def f():
    return SimpleNamespace(
        functions=mt,
        example="denoise --size=33 --steps=100",
        tensor=tensor,
        array=array,
        compile=compiled,
        vmap=torch.func.vmap,
        vjp=lambda function, point, adjoint: (lambda y, pull: pull({k: adjoint[k] for k in y})[0])(
            *torch.func.vjp(function, point)
        ),
        jvp=lambda function, point, tangent: torch.func.jvp(function, (point,), (tangent,))[1],
    )


def wrap(name, function, state):
    if name == "checkpoint":
        return checkpoint(function, state, use_reentrant=False)
    for _ in range(STEPS if name == "for" else 1):
        state = function(state)
    return state


def both_losses(seed, wrappers=(("for",),)):
    program, like = random_program(np.random.default_rng(seed), wrappers), likes()
    point, direction, used = point_of(seed)

    def ours(x):
        parallel = Parallel(mt, torch, wrap, like, dropped := [])
        return mt.join(parallel.loss(program, used, x), dropped)

    return ours, partial(serial_loss, torch, program, used), torch.tensor(point), torch.tensor(direction)


def gradient_of(loss, point):
    x = point.clone().requires_grad_()
    return torch.autograd.grad(loss(x), x)[0]


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_of_random_programs_with_checkpoints(seed):
    ours, serial, point, _ = both_losses(seed, [("for",), ("checkpoint",), ("checkpoint", "plain")])
    close(gradient_of(ours, point[:, RANK]), gradient_of(serial, point)[:, RANK])


@pytest.mark.parametrize("seed", SEEDS)
def test_torch_func_on_random_programs(seed):
    ours, serial, point, direction = both_losses(100 + seed)
    x, dx, func = point[:, RANK].clone(), direction[:, RANK].clone(), torch.func
    gradient, curvature = (each[:, RANK] for each in func.jvp(func.grad(serial), (point,), (direction,)))
    slope = func.jvp(serial, (point,), (direction,))[1]
    close(WORLD.allreduce(float(func.jvp(ours, (x,), (dx,))[1])), slope)
    close(func.vmap(func.grad(ours))(torch.stack([x, x]))[1], gradient)
    close(
        func.vmap(lambda dx: func.jvp(func.grad(ours), (x,), (dx,))[1])(torch.stack([dx, dx]))[1], curvature
    )
    close(func.vmap(func.vjp(func.grad(ours), x)[1])(torch.stack([dx, dx]))[0][1], curvature)
    close(torch.autograd.functional.vhp(ours, x, dx)[1], curvature)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_traced_random_programs(seed):
    ours, serial, point, direction = both_losses(200 + seed)
    x, dx, gradient = point[:, RANK].clone(), direction[:, RANK].clone(), gradient_of(serial, point)
    close(gradient_of(compiled(ours), x), gradient[:, RANK])
    close(make_fx(torch.func.grad(ours))(dx)(x), gradient[:, RANK])
    slope = torch.func.linearize(ours, x)[1]
    for factor in 1, 2:
        close(WORLD.allreduce(float(slope(factor * dx))), factor * (gradient * direction).sum())


def calls():
    u = mw.zeros(2 * SIZE, shadow=1, periodic=True)
    return {
        "reflect": partial(mt.reflect, like=u),
        "gmove": lambda x: mt.gmove(torch.zeros(4), x, u, u[::-1]),
        "allreduce": mt.allreduce,
        "sendrecv": partial(mt.sendrecv, dest=RIGHT, source=LEFT),
    }


@two_ranks
@pytest.mark.parametrize("name", ["reflect", "gmove", "allreduce", "sendrecv"])
def test_adjoints_of_different_calls_are_never_swapped(name):
    call, x = calls()[name], torch.ones(4, requires_grad=True)
    for _ in range(2):  # the second run takes another way
        results = call(x), call(2 * x)
        with pytest.raises(ValueError, match=r"use join\(loss, result\)"):
            results[RANK].sum().backward()
        call(x).sum().backward()


@two_ranks
def test_a_rank_that_skips_an_adjoint_and_waits_elsewhere_is_found_out():
    loss = calls()["reflect"](torch.ones(4, requires_grad=True)).sum()
    if RANK == 0:
        with pytest.raises(TimeoutError, match=r"(?s)rank 1 stands still in \(barrier.*use join\(loss"):
            loss.backward()
    mw.barrier()
    loss.backward()


@pytest.mark.skipif(MPI.Query_thread() >= MPI.THREAD_SERIALIZED, reason="any thread may call MPI")
def test_a_backward_pass_on_another_thread_needs_a_thread_level():
    loss = calls()["reflect"](torch.ones(4, requires_grad=True)).sum()
    loss.backward(retain_graph=True)
    with ThreadPoolExecutor() as pool, pytest.raises(MPI.Exception, match="below THREAD_SERIALIZED"):
        pool.submit(loss.backward).result()


def test_the_batching_of_autograd_is_refused():
    with pytest.raises(NotImplementedError, match=r"use torch\.func"):
        torch.autograd.functional.jacobian(calls()["reflect"], torch.ones(4), vectorize=True)


def test_backward_may_run_twice_as_through_any_linear_operation():
    x = torch.ones(4, requires_grad=True)
    result = mt.allreduce(calls()["reflect"](x))
    for factor in 1, 2:
        (result + factor).sum().backward()
    equal(x.grad, [0, 4 * SIZE, 4 * SIZE, 0])


@two_ranks
def test_the_other_end_of_sendrecv_may_be_plain_mpi():
    x, seen = torch.arange(3.0, requires_grad=True), np.empty(3)
    if RANK == 0:
        (mt.sendrecv(x, 1, 1, tag=7) ** 2).sum().backward()
        equal(x.grad, 18 * x.detach())
    else:
        for _ in "forward", "backward":
            WORLD.Recv(seen, 0)
            WORLD.Send(3 * seen, 0, 7)


@two_ranks
def test_adjoints_of_different_arrays_raise_rather_than_wait():
    x = torch.ones(4, requires_grad=True)
    results = [calls()["reflect"](x) for _ in range(2)]
    with pytest.raises(ValueError, match=r"use join\(loss, result\)"):
        results[RANK].sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_which_one_rank_saves_more(reentrant):
    reflect, ones = calls()["reflect"], torch.ones(4)

    def block(x):
        y = reflect(x.sin())
        mask = reflect(ones)  # it has no derivative, and is last
        return y * mask if RANK else y

    def loss(run, x):
        return run(block, run(block, x)).sum()

    x, y = (torch.arange(4.0, requires_grad=True) for _ in range(2))
    loss(partial(checkpoint, use_reentrant=reentrant), x).backward()
    loss(lambda function, x: function(x), y).backward()
    close(x.grad, y.grad)


@two_ranks
def test_a_reentrant_checkpoint_on_one_rank_raises():
    reflect, x = calls()["reflect"], torch.ones(4, requires_grad=True)
    result = checkpoint(reflect, x, use_reentrant=True) if RANK else reflect(x)
    with pytest.raises(ValueError, match="checkpoint the same calls"):
        result.sum().backward()


@pytest.mark.parametrize("name", ["reflect", "gmove", "allreduce", "sendrecv"])
def test_the_operation_passes_opcheck(name):
    graph = make_fx(lambda x: calls()[name](x))(torch.ones(4)).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.middleware.communicate.default)
    key, _, tensors = node.args
    inputs = [torch.arange(4.0, requires_grad=True) for _ in tensors]
    torch.library.opcheck(node.target, (key, None, inputs))
    torch.library.opcheck(torch.ops.middleware.last_number.default, (key, torch.ones(4)))


def test_a_compiled_network_with_changing_batches():
    u = mw.zeros((4 * SIZE, 4), shadow=1)
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(2, 2, 3)

    def loss(x):
        padded = mt.reflect(
            torch.nn.functional.pad(x, (1,) * 4), u, periodic=(True, False), wall=mw.Dirichlet(0.5)
        )
        unused = mt.allreduce(x.detach().sum())
        return layer(padded).tanh().sum() * (1 if RANK else unused / unused)

    fast = compiled(loss)
    for batch in 1, 3:
        x = torch.randn(batch, 2, 4, 4) + RANK
        close(gradient_of(fast, x), gradient_of(loss, x))


def test_sections_seams_and_checkpoints_in_a_compiled_function():
    u, x = mw.zeros(2 * SIZE, shadow=1), torch.arange(4.0) + RANK
    sections, seams = (u[1:], u[:0:-1]), [mw.Seam(u.beyond(0, "hi"), u[:1], sign=-1)]

    def block(x, wall):
        return mt.reflect(mt.gmove(x, x.sin(), *sections), u, wall=wall, seams=seams).cos()

    def loss(wall, x):
        return checkpoint(block, x, wall, use_reentrant=False).sum()

    fast = compiled(loss, dynamic=True)
    for wall in 0.5, 1.5:
        close(gradient_of(partial(fast, wall), x), gradient_of(partial(loss, wall), x))


@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap"])
def test_torch_func_in_a_compiled_function(transform):
    reflect, x = calls()["reflect"], torch.arange(4.0) + RANK

    def loss(x):
        return (reflect(x) ** 3).sum()

    function = {
        "grad": torch.func.grad(loss),
        "jvp": lambda x: torch.func.jvp(loss, (x,), (x + 1,))[1],
        "vmap": lambda x: torch.func.vmap(loss)(torch.stack([x, 2 * x])),
    }[transform]
    close(compiled(function)(x), function(x))


def test_views_are_read_as_they_appear():
    x = torch.tensor([1 + 2j, 3j])
    for view in x.conj(), x.conj().imag, x[:1].expand(3), torch.eye(3)[:, 1]:
        equal(mt.sendrecv(view, RIGHT, LEFT), view.resolve_conj().resolve_neg())


@pytest.mark.parametrize(
    ("op", "serial"),
    [(MPI.SUM, torch.sum), (MPI.PROD, torch.prod), (MPI.MAX, torch.max), (MPI.MIN, torch.min)],
    ids=["sum", "prod", "max", "min"],
)
def test_nested_derivatives_in_every_order(op, serial):
    def forward(function):
        return lambda x: torch.func.jvp(function, (x,), (torch.ones(()),))[1]

    def backward(function):  # the ranks' results are equal, and each holds a share of the gradient
        return lambda x: mt.allreduce(torch.func.grad(function)(x)) / SIZE

    x = torch.tensor(0.7)
    for orders in [*product([forward, backward], repeat=2), [forward] * 3, [backward, forward, forward]]:
        ours, expected = (
            lambda x: mt.allreduce((x + RANK).sin(), op).exp(),
            lambda x: serial((x + torch.arange(SIZE)).sin()).exp(),
        )
        for differentiate in orders:
            ours, expected = differentiate(ours), torch.func.grad(expected)
        close(ours(x), expected(x))
    found = dual_tangent(lambda x: mt.allreduce(x + RANK, op), x)
    close(found, dual_tangent(lambda x: serial(x + torch.arange(SIZE)), x))


def dual_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


def exported(function, x):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, x: function(x)})
    return torch.export.export(module(), (x,)).module()


@pytest.mark.parametrize("trace", [lambda function, x: make_fx(function)(x), exported], ids=["fx", "export"])
@pytest.mark.parametrize("name", ["reflect", "gmove", "allreduce", "sendrecv"])
def test_a_traced_graph_under_torch_func(name, trace):
    call, x = calls()[name], torch.arange(4.0) + RANK

    def function(x):
        return (call(x.sin()) * x).sum()

    graph = trace(function, x)
    for transformed in (
        lambda each: torch.func.jvp(each, (x,), (x,))[1],
        lambda each: torch.func.grad(each)(x),
        lambda each: torch.func.vmap(each)(torch.stack([x, 2 * x])),
        lambda each: torch.func.jvp(torch.func.grad(each), (x,), (x,))[1],
        lambda each: make_fx(torch.func.grad(each))(2 * x)(x),
        lambda each: torch.func.grad(make_fx(each)(x.clone().requires_grad_()))(x),
        lambda each: gradient_of(each, x),
    ):
        close(transformed(graph), transformed(function))
    close(torch.func.functionalize(graph)(x), function(x))
    close(make_fx(torch.func.functionalize(graph))(2 * x)(x), function(x))
    for with_duals in dual_tangent, torch.func.linearize:
        with pytest.raises(NotImplementedError, match="takes no dual tensors"):
            with_duals(graph, x)


def test_the_tangent_of_a_traced_gradient():
    ours, serial, point, direction = both_losses(200)
    x, dx = point[:, RANK].clone(), direction[:, RANK].clone()
    expected = torch.func.jvp(torch.func.grad(serial), (point,), (direction,))[1]
    close(torch.func.jvp(make_fx(torch.func.grad(ours))(dx), (x,), (dx,))[1], expected[:, RANK])


def test_a_default_device_is_not_taken_for_a_trace():
    traced = len(mt._traced)
    with torch.device("cpu"):
        close(gradient_of(lambda x: mt.allreduce(x).sum(), torch.ones(17)), torch.full((17,), SIZE))
    assert len(mt._traced) == traced


def test_a_compiled_function_refuses_a_dual_tensor():
    x, function = torch.ones(2), compiled(lambda x: mt.allreduce(x) + x)
    with forward_ad.dual_level():
        close(function(x), (SIZE + 1) * x)
    with pytest.raises(NotImplementedError, match="takes no dual tensors"):
        dual_tangent(function, x)


def test_a_compiled_tangent_of_a_product():
    def slope(x):
        return torch.func.jvp(lambda x: mt.allreduce(x, MPI.PROD), (x,), (x,))[1]

    x = torch.tensor([2.0, 3.0])
    close(compiled(slope)(x), SIZE * x**SIZE)


def test_second_derivatives_of_graphs_whose_ranks_use_different_results():
    def loss(x):
        y = mt.allreduce(x * x)
        return (mt.join(x, y) if RANK == 0 else y * y).sum()

    def slope_of(function):
        return lambda x: torch.autograd.grad(function(x), x, create_graph=True)[0].sum()

    x = torch.ones(2)
    expected = torch.full((2,), 12.0 * SIZE * (SIZE - 1))
    close(gradient_of(make_fx(lambda x: torch.func.grad(loss)(x).sum())(x), x), expected)
    close(gradient_of(slope_of(make_fx(loss)(x)), x), expected)


def checkpointed(function, *arguments, **options):
    return checkpoint(function, *arguments, use_reentrant=False, **options)


def plainly(function, *arguments):
    return function(*arguments)


@pytest.mark.parametrize("name", ["reflect", "gmove", "allreduce", "sendrecv"])
def test_checkpoints_that_ranks_recompute_in_different_orders_or_never(name):
    call, constant = calls()[name], torch.arange(4.0) + RANK

    def loss(run, x):
        def inner(state):
            y = call(state[0].sin())
            return y.mul_(2), (y * call(constant)).sin()

        def outer(state):
            y, z = run(inner, (call(state[0].cos()),))
            return y, z, y.sin()

        y, z, later = run(outer, (x,))
        unshared = run(lambda x: (x * call(constant)).sin(), x)
        return mt.join((z if RANK else later + unshared).sum(), y)

    def second_derivative(run):
        return gradient_of(
            lambda x: torch.autograd.grad(loss(run, x), x, create_graph=True)[0].square().sum(), constant
        )

    close(gradient_of(partial(loss, checkpointed), constant), gradient_of(partial(loss, plainly), constant))
    close(second_derivative(checkpointed), second_derivative(plainly))


@pytest.mark.parametrize("within", ["grad", "grad, to the end", "vmap", "hooks", "selective"])
def test_what_a_checkpoint_may_enclose(within):
    reflect, options = calls()["reflect"], {"early_stop": within != "grad, to the end"}

    def step(x):
        return mt.allreduce(reflect(x.sin()), MPI.PROD).sin()

    def block(x):
        if within.startswith("grad"):
            return step(torch.autograd.grad(step(x).sum(), x, create_graph=True)[0])
        if within == "vmap":
            return torch.func.vmap(step)(torch.stack([x, 2 * x]))
        with torch.autograd.graph.save_on_cpu() if within == "hooks" else nullcontext():
            y = step(x)
        return step(y)

    if within == "selective":
        options["context_fn"] = partial(create_selective_checkpoint_contexts, [torch.ops.aten.sin.default])
    x = torch.arange(4.0) + RANK
    found = gradient_of(lambda x: checkpointed(block, x, **options).sum(), x)
    close(found, gradient_of(lambda x: block(x).sum(), x))


def test_a_checkpoint_around_walls_seams_ghosts_and_batches():
    u = mw.zeros((2 * SIZE, 3), shadow=[(2, 1), 1])
    rows = mw.Template(3 * SIZE)
    v = mw.zeros(rows, shadow=mw.Ghosts(rows, [3 * RIGHT + 2, 3 * LEFT]))
    seams = [mw.Seam(u.beyond(0, "hi"), u[:1, ::-1], sign=-1)]

    def block(x):
        field = (x[0] * torch.arange(50.0).reshape(2, 5, 5)).sin()
        filled = mt.reflect(field, u, wall=mw.Dirichlet(x[1].sin()))
        both = mt.reflect({"k": (9 * field).int(), "f": filled.cos()}, u, periodic=True)
        folded = mt.reduce_shadow(mt.reflect(field, u, seams=seams).sin(), u, periodic=True)
        return (both["f"] * both["k"] + filled * folded).sin().sum() + mt.reflect(x.cos(), v).sin().sum()

    x = torch.arange(1.0, 6.0) + RANK
    close(gradient_of(partial(checkpointed, block), x), gradient_of(block, x))


def test_a_checkpoint_keeps_only_the_shadows_and_frees_them():
    u, x = mw.zeros(100 * SIZE, shadow=1, periodic=True), torch.ones(102, requires_grad=True)
    gc.collect()
    before = set(recomputation._received)
    y = checkpointed(lambda x: mt.reflect(x, u).sin(), x)
    ((received,),) = [calls for frame, calls in recomputation._received.items() if frame not in before]
    assert sum(values.numel() for *_, values in received.cells) == 2
    y.sum().backward()
    del y
    gc.collect()
    assert set(recomputation._received) <= before


def test_a_checkpoint_whose_function_caches_a_result():
    def total(x):
        return mt.allreduce(x.sum())

    def block(x):
        if not counts:
            with torch.no_grad():
                counts.append(total(torch.ones(1)))
        return (total(x) / counts[0]).sin()

    counts, x = [], torch.full((2,), 0.1)
    close(gradient_of(partial(checkpointed, block), x), gradient_of(block, x))


def test_a_checkpoint_in_which_only_some_calls_are_traced():
    subclass = type("Subclass", (torch.Tensor,), {})

    def block(x):
        for kind in subclass, torch.Tensor, subclass:
            x = mt.allreduce(x.sin().as_subclass(kind)).sin()
        return x.sum()

    x = torch.arange(4.0) + RANK
    close(gradient_of(partial(checkpointed, block), x), gradient_of(block, x))


@two_ranks
@pytest.mark.mpi_timeout(400)
def test_inductor_keeps_the_order_of_the_calls():
    """Left to itself, it gives the calls of this program another order on each rank."""
    ours, serial, point, _ = both_losses(201)
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        found = gradient_of(torch.compile(ours, fullgraph=True), point[:, RANK].clone())
    close(found, gradient_of(serial, point)[:, RANK])
