"""Where each public name lives. Loading this starts MPI."""

from .p2p.comm import Comm as Comm
from .runtime.async_table import test_async as test_async
from .runtime.async_table import wait_async as wait_async
from .runtime.request import Prequest as Prequest
from .runtime.request import Request as Request
