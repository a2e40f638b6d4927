"""The `aotpack` command."""

import os

# numpy's BLAS is never used here, and its threads slow the start and spin against the engine's.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The process is ours, so tokenizers may keep its threads. Without them a long text stalls a server.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
