"""QEfficient 1.23 multiplies Llama 3.2 Vision's masks of -inf by 0, which gives NaN. Not here."""

from QEfficient.transformers import modeling_utils

from mm_conformance.engines.qefficient.target import QEfficientEngine

modeling_utils.MIN_MASKED_ATTENTION_VALUE = -1e4
Engine = QEfficientEngine
