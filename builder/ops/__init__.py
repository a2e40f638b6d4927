"""The ops of a graph. Each one's PyTorch body is its specification.

Values are matrices of [rows, width], with one row for each token. Indices are [rows, 1].
"""

# With stars, a new op needs no line here.
# ruff: noqa: F403
from aotpack.builder.ops import fused as _fused  # noqa: F401  # declared, and not public
from aotpack.builder.ops.activations import *
from aotpack.builder.ops.attention import *
from aotpack.builder.ops.declaration import *
from aotpack.builder.ops.experts import *
from aotpack.builder.ops.indexing import *
from aotpack.builder.ops.matrices import *
from aotpack.builder.ops.norms import *
from aotpack.builder.ops.primitives import *
from aotpack.builder.ops.recurrent import *
