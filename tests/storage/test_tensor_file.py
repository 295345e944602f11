import numpy as np
import pytest
import torch

import straightflow as sf
from straightflow.storage.tensor_file import load_tensors, save_tensors


def test_views_of_one_storage_are_saved_with_their_own_values(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    tensors = {"row": matrix[1], "whole": matrix, "transposed": matrix.T, "scalar": matrix[2, 1]}
    tensors |= {"strided": matrix[:1, 2], "empty": matrix[:0], "expanded": matrix[0].expand(2, 4)}
    save_tensors(tmp_path / "file", "model", tensors)
    torch.testing.assert_close(load_tensors(tmp_path / "file", "model")[0], tensors)


def test_saving_a_model_replaces_only_a_model_without_overwrite(tmp_path):
    model = sf.train(np.eye(4), steps=1)
    path = tmp_path / "weights.safetensors"
    path.write_text("a user's file")
    with pytest.raises(sf.StraightflowError, match="overwrite=True"):
        model.save(path)
    assert path.read_text() == "a user's file"
    model.save(path, overwrite=True)
    model.save(path)
    assert sf.load(path).spec == model.spec
