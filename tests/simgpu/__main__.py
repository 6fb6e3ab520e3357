"""Usage: python -m tests.simgpu [--dry] ARGS...

Runs `python ARGS...` on a simulated H100. With --dry no floating-point value is computed, so that models of full size
can be run for their launch counts, memory and host time.
"""

import os
import sys

from tests.simgpu.launcher import environment

if __name__ == "__main__":
    dry = sys.argv[1:2] == ["--dry"]
    if not (arguments := sys.argv[1 + dry :]):
        sys.exit(__doc__)
    os.execve(sys.executable, [sys.executable, *arguments], environment(dry))
