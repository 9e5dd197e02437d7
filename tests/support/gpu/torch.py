"""As much of PyTorch on a GPU as the library looks at."""

from types import SimpleNamespace

DLPACK_CUDA = 2


class Tensor:
    requires_grad, is_cuda = False, True

    def __init__(self, array):
        self.array, self.device = array, SimpleNamespace(index=array.device.id)

    def is_neg(self):
        return False

    is_conj = is_neg

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.device.index

    def __dlpack__(self, stream):
        return self.array


def torch_with(stream):
    """A module whose current stream is this one."""
    cuda = SimpleNamespace(
        is_initialized=lambda: True, current_stream=lambda _: SimpleNamespace(cuda_stream=stream.ptr)
    )
    return SimpleNamespace(Tensor=Tensor, cuda=cuda)
