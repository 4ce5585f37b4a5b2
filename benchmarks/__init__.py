"""torchfuse beside Inductor and eager. Run `python -m benchmarks.<name> --help` from the root."""

import os

# Otherwise each use of the profiler logs two lines into the middle of a table.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
