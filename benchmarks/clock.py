"""The benchmarks' clock. With BENCH_CPU_TIME=1 and one thread it counts CPU time, which a busy machine leaves alone."""

import os
import time

now = time.process_time if os.environ.get("BENCH_CPU_TIME") else time.perf_counter
