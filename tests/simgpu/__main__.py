"""Usage: python -m tests.simgpu [--dry | --bare] ARGS...

Runs `python ARGS...` on a simulated H100. With --dry no floating-point value is computed, so that models of full size
can be run for their launch counts and memory. With --bare no value is computed at all, so that torch's ops take the
host as long as on a GPU.
"""

import os
import sys

from tests.simgpu import MODE_VARIABLE
from tests.simgpu.launcher import environment

if __name__ == "__main__":
    mode = sys.argv[1][2:] if sys.argv[1:2] in (["--dry"], ["--bare"]) else ""
    if not (arguments := sys.argv[2 if mode else 1 :]):
        sys.exit(__doc__)
    os.execve(
        sys.executable, [sys.executable, *arguments], environment(bool(mode)) | ({MODE_VARIABLE: mode} if mode else {})
    )
