"""Where each public name lives. Loading this starts MPI."""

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
from .p2p.comm import Comm as Comm
from .runtime.async_table import test_async as test_async
from .runtime.async_table import wait_async as wait_async
from .runtime.request import Prequest as Prequest
from .runtime.request import Request as Request
