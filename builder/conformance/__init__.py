"""The checks that every target and plugin must pass. The names below are the public interface."""

from aotpack.builder.conformance.model_checks import check_model
from aotpack.builder.conformance.op_checks import check_ops
from aotpack.builder.conformance.pooling_checks import check_pooling_model

__all__ = ["check_model", "check_ops", "check_pooling_model"]
