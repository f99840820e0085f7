import mlx.core as mx
import numpy as np
import pytest

import runner
from runner.backends import open_backend
from runner.models.builder import Builder
from runner.models.layers import Embedding

TABLE = np.arange(15.0).reshape(5, 3)  # float64, which is narrowed at the door


def test_an_embedding_gives_rows_by_id(backend_name):
    backend = open_backend(backend_name, "float32")
    with backend.active():
        embedding = Embedding(backend, TABLE)
        np.testing.assert_array_equal(embedding([[4, 0, 4]]), TABLE[None, [4, 0, 4]])
        np.testing.assert_array_equal(embedding(mx.array([[1, 2]]).T), TABLE[[1, 2], None])
        assert embedding(np.zeros((2, 0), int)).shape == (2, 0, 3)


@pytest.mark.parametrize("ids", [[5], [0, -1], [2**40], [1.5]])
def test_an_id_that_is_not_a_row_is_an_error(backend_name, ids):
    with pytest.raises(runner.UsageError, match="token id"):
        Embedding(open_backend(backend_name), TABLE)(ids)


def test_a_missing_or_misshapen_tensor_is_named():
    builder = Builder({"att.key.weight": TABLE}, open_backend("cpu")) / "att"
    with pytest.raises(runner.ModelError, match=r"no tensor att\.value\.weight"):
        builder.linear("value", 5, 3)
    with pytest.raises(
        runner.ModelError, match=r"att\.key\.weight has shape \(5, 3\), not \(any, 4\)"
    ):
        builder.linear("key", None, 4)
