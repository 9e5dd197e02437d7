"""Both frameworks in one job of two ranks, JAX with two devices. The oracle is serial PyTorch."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import torch
from mpi4py import MPI

import middleware as mw
import middleware.jax as mj
import middleware.torch as mt

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
torch.set_num_threads(1)
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
N, STEPS = 6, 3
close = partial(np.testing.assert_allclose, rtol=1e-10, atol=1e-12)

U = mw.zeros(mw.Template((N, N), onto=mw.Nodes((-1, -1))), shadow=1)
V = mw.zeros(mw.Template((N, N), ("*", "cyclic"), mw.Nodes()))
MINE = U.indices()
FIELD, DIRECTION = np.random.default_rng(0).standard_normal((2, N, N))
TABLE = np.array([[0.0, 2, 5, 1], [3, 0, 5, 4], [2, 0, 1, 4], [1.5, 7, 5, -2]])[:SIZE]


def repeat(step, state):
    for _ in range(STEPS):
        state = step(state)
    return state


def scan(step, state):
    return jax.lax.scan(lambda state, _: (step(state), None), state, length=STEPS)[0]


TORCH = SimpleNamespace(m=mt, xp=torch, pad=lambda a: torch.nn.functional.pad(a, (1,) * 4), loop=repeat)
JAX = SimpleNamespace(m=mj, xp=jnp, pad=lambda a: jnp.pad(a, 1), loop=scan)


def stencil(xp, a):
    return xp.sin(a[:-2, 1:-1] * a[1:-1, 2:]) + 0.3 * a[2:, 2:] + 0.1 * a[1:-1, :-2]


def serial(field):
    def step(a):
        wrapped = torch.cat([a[-1:], a, a[:1]])
        return stencil(torch, torch.cat([torch.full((N + 2, 1), 0.5), wrapped, wrapped[:, -1:]], 1))

    a = repeat(step, field)
    a = a + torch.roll(a**2, -1, 0)
    moved = torch.cat([torch.zeros(1, N), a.flip(1)[:-1]])
    return (moved * torch.arange(N)).sum() ** 2 + (a[2] ** 3).sum()


def parallel(f, field):
    """The same loss on every rank."""

    def step(a):
        return stencil(f.xp, f.m.reflect(f.pad(a), U, periodic=(True, False), wall=(None, (0.5, "edge"))))

    a = f.loop(step, field)
    deposits = f.pad(a) + f.xp.roll(f.pad(a**2), -1, 0)
    padded = f.m.reduce_shadow(deposits, U, periodic=True)
    moved = f.m.gmove(f.xp.zeros(V.padded.shape, dtype=a.dtype), padded, V[1:], U[:-1, ::-1])
    row = f.m.gmove(f.xp.zeros(N, dtype=a.dtype), padded, None, U[2])
    return f.m.allreduce((moved * f.xp.asarray(V.indices()[1])).sum()) ** 2 + (row**3).sum()


def ranked(f, x):
    """Every operator, and a shift whose result the last rank does not use. The loss differs by rank."""
    total = sum(f.m.allreduce(x, op).sum() * k for k, op in enumerate((MPI.PROD, MPI.MAX, MPI.MIN), 1))
    dest, source = RANK - 1 if RANK else MPI.PROC_NULL, RANK + 1 if RANK + 1 < SIZE else MPI.PROC_NULL
    shifted = f.m.sendrecv(x**2, dest, source)
    return f.m.join(total, shifted) if RANK == SIZE - 1 else total + (shifted * x).sum()


def ranked_serially(table):
    total = table.prod(0).sum() + 2 * table.amax(0).sum() + 3 * table.amin(0).sum()
    return SIZE * total + (table[1:] ** 2 * table[:-1]).sum()


def expectations(function, point, direction):
    gradient, value = torch.func.grad_and_value(function)(torch.tensor(point))
    return value.item(), gradient.numpy(), np.vdot(gradient.numpy(), direction)


def summed(number):
    return WORLD.allreduce(float(number))


def check_torch(function, point, direction, value, gradient, slope):
    x = torch.tensor(point, requires_grad=True)
    loss = function(TORCH, x)
    loss.backward()
    close(summed(loss.item()), value)
    close(x.grad, gradient)
    close(torch.func.grad(partial(function, TORCH))(torch.tensor(point)), gradient)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.tensor(point), torch.tensor(direction))
        close(summed(torch.autograd.forward_ad.unpack_dual(function(TORCH, dual)).tangent), slope)


def check_jax(function, point, direction, value, gradient, slope, wrap=jax.jit):
    loss, found = wrap(jax.value_and_grad(partial(function, JAX)))(point)
    tangent = wrap(lambda x, dx: jax.jvp(partial(function, JAX), (x,), (dx,))[1])(point, direction)
    jax.effects_barrier()
    close(summed(loss), value)
    close(found, gradient)
    close(summed(tangent), slope)


def check_programs():
    value, gradient, slope = expectations(serial, FIELD, DIRECTION)
    for check in check_torch, check_jax:
        check(lambda f, x: parallel(f, x) / SIZE, FIELD[MINE], DIRECTION[MINE], value, gradient[MINE], slope)
    value, gradient, slope = expectations(ranked_serially, TABLE, TABLE + 1)
    for check in check_torch, check_jax, partial(check_jax, wrap=lambda function: function):
        check(ranked, TABLE[RANK], TABLE[RANK] + 1, value, gradient[RANK], slope)


def check_complex_products():
    table = TABLE + 1j
    whole, x = torch.tensor(table, requires_grad=True), torch.tensor(table[RANK], requires_grad=True)
    (SIZE * whole.prod(0).imag.sum()).backward()
    mt.allreduce(x, MPI.PROD).imag.sum().backward()
    close(x.grad, whole.grad[RANK])
    found = jax.jit(jax.grad(lambda x: mj.allreduce(x, MPI.PROD).imag.sum()))(table[RANK])
    close(found, whole.grad[RANK].numpy().conj())  # JAX's gradients are the conjugates of PyTorch's


def check_second_derivatives():
    def loss(m, x):
        return m.allreduce((x**2).sum()) / SIZE + m.allreduce(x, MPI.MAX).sum()

    close(torch.func.jacrev(torch.func.grad(partial(loss, mt)))(torch.ones(2)), 2 * np.eye(2))
    close(jax.jit(jax.hessian(partial(loss, mj)))(jnp.ones(2)), 2 * np.eye(2))


def check_sharded_programs():
    halves = jax.NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x"))
    x = jax.device_put(np.arange(4.0), halves)
    close(jax.jit(jax.grad(lambda x: (mj.allreduce(x) ** 2).sum()))(x), 2 * SIZE**2 * x)


def check_one_framework_on_each_rank():
    x = np.arange(3.0) + RANK
    if RANK:
        found = jax.grad(lambda x: (mj.sendrecv(x, 0, 0) ** 2).sum())(x)
    else:
        found = torch.func.grad(lambda x: (mt.sendrecv(x, 1, 1) ** 2).sum())(torch.tensor(x))
    close(found, 2 * x)


def check_order_of_jax_calls():
    """Results that only some ranks use, and compiled calls that are still running when an eager one comes."""

    @jax.jit
    def unused(x):
        results = [mj.allreduce(x * k) for k in range(1, 4)]
        return results[RANK % 3]

    large = jnp.ones(200_000)
    found = [unused(large * k) for k in range(3)]
    close(mj.allreduce(jnp.ones(2)), SIZE)
    close([each[0] for each in found], SIZE * (RANK % 3 + 1) * np.arange(3))


def check_tracing_anew_on_one_rank():
    total = jax.jit(lambda x: mj.allreduce(x.sum()))
    close([total(jnp.ones(1 + k * RANK)) for k in range(2)], [2, 3])
    jax.effects_barrier()


def check_results_stay_on_their_device():
    x = jax.device_put(jnp.ones(3), jax.devices()[1])
    for function in mj.allreduce, jax.jit(mj.allreduce), jax.grad(lambda x: (mj.allreduce(x) * x).sum()):
        assert function(x).devices() == x.devices()


check_programs()
check_order_of_jax_calls()
check_complex_products()
check_second_derivatives()
check_tracing_anew_on_one_rank()
check_results_stay_on_their_device()
check_sharded_programs()
check_one_framework_on_each_rank()
assert not U.padded.any()
print("all agree")
