from collections.abc import Callable

from torch import Tensor

from fastctc.backends.native import Fields

why_no_cuda: str

class Kernels:
    name: str
    lanes: int
    def ctc_forward(
        self, params: Fields, threads: int, empty_int32: Callable[[int], Tensor], /
    ) -> bool: ...
    def row_gradient(self, params: Fields, threads: int, /) -> None: ...

def supported_kernels() -> dict[str, Kernels]: ...
