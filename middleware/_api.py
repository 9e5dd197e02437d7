"""Where each public name lives. Loading this starts MPI."""

from typing import TYPE_CHECKING

from .adjoint.tangent import Tangent as Tangent
from .adjoint.tape import Tape as Tape
from .arrays.array import Array as Array
from .arrays.array import reflect_init as reflect_init
from .arrays.array import zeros as zeros
from .arrays.coarrays import Coarray as Coarray
from .arrays.collectives import barrier as barrier
from .arrays.collectives import bcast as bcast
from .arrays.gmove import gmove as gmove
from .arrays.gmove import gmove_init as gmove_init
from .arrays.nodes import Nodes as Nodes
from .arrays.reductions import reduction as reduction
from .arrays.slabs import partitioned_reflect_init as partitioned_reflect_init
from .arrays.synchronization import post as post
from .arrays.synchronization import sync_all as sync_all
from .arrays.synchronization import sync_images as sync_images
from .arrays.synchronization import sync_memory as sync_memory
from .arrays.synchronization import wait as wait
from .arrays.tasks import task as task
from .arrays.template import Template as Template
from .geometry.distributions import Block as Block
from .geometry.distributions import Cyclic as Cyclic
from .geometry.distributions import GBlock as GBlock
from .p2p.buffered import Attach_buffer as Attach_buffer
from .p2p.buffered import Detach_buffer as Detach_buffer
from .p2p.buffered import Flush_buffer as Flush_buffer
from .p2p.buffered import Iflush_buffer as Iflush_buffer
from .p2p.comm import Comm as Comm
from .runtime.async_table import join_async as join_async
from .runtime.async_table import test_async as test_async
from .runtime.async_table import wait_async as wait_async
from .runtime.parent import when_all as when_all

if TYPE_CHECKING:  # a type checker does not see that our requests are instances of the renamed classes
    from .runtime.generalized import Grequest as Grequest
    from .runtime.request import Prequest as Prequest
    from .runtime.request import Request as Request
else:
    from .runtime.renamed import Grequest as Grequest
    from .runtime.renamed import Prequest as Prequest
    from .runtime.renamed import Request as Request
