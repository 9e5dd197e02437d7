"""Where each public name lives. Loading this starts MPI."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from .adjoint.folds import Operator as Operator
from .adjoint.tangent import Tangent as Tangent
from .adjoint.tape import Tape as Tape
from .arrays.array import Array as Array
from .arrays.array import zeros as zeros
from .arrays.fields import reduce_shadow as reduce_shadow
from .arrays.fields import reduce_shadow_init as reduce_shadow_init
from .arrays.fields import reflect as reflect
from .arrays.fields import reflect_init as reflect_init
from .arrays.ghosts import Ghosts as Ghosts
from .arrays.gmove import gmove as gmove
from .arrays.gmove import gmove_init as gmove_init
from .arrays.migration import migrate as migrate
from .arrays.nodes import Nodes as Nodes
from .arrays.partitioned_reflect import partitioned_reflect_init as partitioned_reflect_init
from .arrays.seams import Seam as Seam
from .arrays.series import Series as Series
from .arrays.storage import load as load
from .arrays.storage import save as save
from .arrays.tasks import task as task
from .arrays.template import Template as Template
from .collectives.broadcasts import bcast as bcast
from .collectives.calls import barrier as barrier
from .collectives.reductions import reduction as reduction
from .compiled.handles import c_handle as c_handle
from .geometry.distributions import Block as Block
from .geometry.distributions import Cyclic as Cyclic
from .geometry.distributions import GBlock as GBlock
from .geometry.walls import Dirichlet as Dirichlet
from .geometry.walls import Neumann as Neumann
from .onesided.coarrays import Coarray as Coarray
from .onesided.synchronization import post as post
from .onesided.synchronization import sync_all as sync_all
from .onesided.synchronization import sync_images as sync_images
from .onesided.synchronization import sync_memory as sync_memory
from .onesided.synchronization import wait as wait
from .p2p.buffered import Attach_buffer as Attach_buffer
from .p2p.buffered import Detach_buffer as Detach_buffer
from .p2p.buffered import Flush_buffer as Flush_buffer
from .p2p.buffered import Iflush_buffer as Iflush_buffer
from .p2p.comm import Comm as Comm
from .requests.async_ids import join_async as join_async
from .requests.async_ids import test_async as test_async
from .requests.async_ids import wait_async as wait_async
from .requests.settings import profile_settings as _profile_settings
from .requests.when_all import when_all as when_all

if TYPE_CHECKING:  # a type checker does not see that our requests are instances of the renamed classes
    from .requests.generalized import Grequest as Grequest
    from .requests.request import Prequest as Prequest
    from .requests.request import Request as Request
else:
    from .requests.public_classes import Grequest as Grequest
    from .requests.public_classes import Prequest as Prequest
    from .requests.public_classes import Request as Request

_is_profiled, _trace = _profile_settings()
if _is_profiled:
    from .profiling.job import Profiler

    Profiler(globals(), _trace)

if "numba.extending" in sys.modules:  # otherwise Numba's entry point will do this
    import_module(".compiled.numba_calls", __package__)
