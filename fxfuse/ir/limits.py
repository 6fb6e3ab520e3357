"""The dtypes and sizes that generated kernels support."""

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
MAX_ROW_WIDTH = 32_768  # a row stays in one block's registers
MAX_ROUTER_WIDTH = 1024  # a token's scores stay in one warp's registers
MAX_HEAD_SIZE = 512  # a tile of queries and its accumulator stay in one block's registers
MAX_FP32_GRADIENT_HEAD_SIZE = 256  # the backward pass's smallest tiles fit in 99 KiB of shared memory
