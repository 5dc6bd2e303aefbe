"""Recognises the errors with which libraries other than torch's allocator run out of GPU memory."""

import re
from typing import NamedTuple


class Failure(NamedTuple):
    library: str
    is_certain: bool  # or the error has other causes too, and counts only if the GPU is full


_MESSAGES = {
    Failure("cuBLAS", True): "CUBLAS_STATUS_ALLOC_FAILED",
    Failure("cuBLAS", False): "CUBLAS_STATUS_(NOT_INITIALIZED|EXECUTION_FAILED)",
    Failure("cuDNN", True): "CUDNN_STATUS_(ALLOC_FAILED|INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED)",
    Failure(
        "cuDNN", False
    ): "CUDNN_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)|unable to find an engine",
    Failure("cuFFT", True): "CUFFT_ALLOC_FAILED",
    Failure("cuFFT", False): "CUFFT_INTERNAL_ERROR",
    Failure("cuSOLVER", True): "CUSOLVER_STATUS_ALLOC_FAILED",
    Failure("cuSOLVER", False): "CUSOLVER_STATUS_(INTERNAL_ERROR|NOT_INITIALIZED)",
    Failure("NCCL", True): r"NCCL(?s:.*)(out of memory|Failed to CUDA (c|m)alloc)",
    Failure("NCCL", False): r"NCCL(?s:.*)unhandled cuda error",
    Failure("CuPy", True): r"Out of memory allocating [\d,]+ bytes",
    Failure("JAX", True): "RESOURCE_EXHAUSTED: Out of memory",
    Failure("CUDA", True): r"CUDA[\w ]*\]?:? (error: )?out of memory$|cudaErrorMemoryAllocation",
}
_MAX_CHAIN = 10


def failure_in(error: BaseException | None) -> Failure | None:
    """Looks at what caused it too. It reads `args`, since str() could run the job's code."""
    for _ in range(_MAX_CHAIN):
        if error is None:
            break
        text = "\n".join(each[:5000] for each in error.args if type(each) is str)
        for failure, pattern in _MESSAGES.items():
            if re.search(pattern, text, re.MULTILINE):
                return failure
        error = error.__cause__ or error.__context__
    return None
