import math
from dataclasses import replace

import pytest

from tests.support import FLAN_T5, LSTM, ROTARY_GROUPED, VOCABULARY, tiny_config
from tfmp.diagnostics.benchmarks.memory import weight_count
from tfmp.models.model import build_model

pytestmark = pytest.mark.framework


@pytest.mark.parametrize(
    "settings", [(), ("model.tie_embeddings=none",), FLAN_T5, ROTARY_GROUPED, ("model.tie_embeddings=target", *LSTM)]
)
def test_the_prediction_counts_the_model_s_matrices(settings):
    model, vocabulary = tiny_config(*settings).model, replace(VOCABULARY, source_size=64, target_size=64)
    shapes = build_model(model, vocabulary, "fp32").weight_shapes()
    matrices = [shape for name, shape in shapes.items() if len(shape) > 1 and "position_bias" not in name]
    assert weight_count(model, vocabulary) == sum(map(math.prod, matrices))
