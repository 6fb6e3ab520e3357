"""The dtypes and sizes that generated kernels support."""

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
MAX_ROW_WIDTH = 32_768  # a row stays in one block's registers
MAX_ROUTER_WIDTH = 1024  # a token's scores stay in one warp's registers
MAX_INDEXER_SIZE = 128  # of an indexer's heads and their columns, since a program holds all heads of a query
MAX_CLASSES = 1 << 24  # formulas hold a label as an fp32 number
MAX_TAPS = 8  # a convolution's loop is unrolled, and loads its input once for each tap
MAX_RANK = 256  # of an adapter; for one row, a block holds all of it
MAX_HEAD_SIZE = 512  # a tile of queries and its accumulator stay in one block's registers
MAX_FP32_GRADIENT_HEAD_SIZE = 256  # the backward pass's smallest tiles fit in 99 KiB of shared memory
