import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _enter_directory_with_data(tmp_path, monkeypatch, boxes):
    monkeypatch.chdir(tmp_path)
    np.save("boxes.npy", boxes)
