"""Runs a command, then prints its seconds, peak MiB and CPU seconds.

A child's peak starts at its parent's, so the parent must be a process as small as this one.
"""

import os
import sys
import time

start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
seconds = time.perf_counter() - start
print(f"[{seconds}, {usage.ru_maxrss / 1024}, {usage.ru_utime + usage.ru_stime}]")
sys.exit(os.waitstatus_to_exitcode(status))
