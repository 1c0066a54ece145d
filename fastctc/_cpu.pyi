why_no_cuda: str

class Kernels:
    """Its methods are those of csrc/bindings_cpu.cpp."""

    name: str
    lanes: int

def ask_for_huge_pages(start: int, size: int, /) -> None: ...
def supported_kernels() -> dict[str, Kernels]: ...
