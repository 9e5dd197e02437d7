"""Where each public name lives. Loading this starts MPI."""

from .arrays.array import Array as Array
from .arrays.array import reflect_init as reflect_init
from .arrays.array import zeros as zeros
from .arrays.gmove import gmove as gmove
from .arrays.gmove import gmove_init as gmove_init
from .arrays.nodes import Nodes as Nodes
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
