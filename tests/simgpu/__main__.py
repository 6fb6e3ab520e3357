"""Usage: python -m tests.simgpu [--dry | --bare] ARGS...

Runs `python ARGS...` on a simulated H100. With --dry no floating-point value is computed, so that models of full size
can be run for their launch counts and memory. With --bare no value is computed at all, so that torch's ops take the
host as long as on a GPU.
"""

import os
import sys

from tests.simgpu.launcher import environment

if __name__ == "__main__":
    arguments = sys.argv[1:]
    mode = arguments.pop(0).removeprefix("--") if arguments[:1] in (["--dry"], ["--bare"]) else "values"
    if not arguments:
        sys.exit(__doc__)
    os.execve(sys.executable, [sys.executable, *arguments], environment(mode))
