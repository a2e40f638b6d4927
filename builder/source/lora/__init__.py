"""A peft adapter, merged into its base a tensor at a time."""

import logging
import os

# peft imports any bitsandbytes that is installed, which on some CPUs would fetch native code from
# the hub. With this it finds none, and need not warn of that.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
