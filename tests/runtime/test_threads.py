"""Batches that run on separate threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import straightflow as sf
from straightflow.runtime.threads import map_in_threads


@pytest.fixture
def two_threads():
    previous = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous)


def test_results_keep_their_order_and_only_workers_get_fewer_threads(two_threads):
    results = map_in_threads(lambda item: (item, torch.get_num_threads()), range(9), 9)
    assert list(results) == [(item, 1) for item in range(9)]
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda item: 1 / item, range(-5, 5), 10))


def test_samples_do_not_depend_on_the_thread_count(boxes, two_threads, monkeypatch):
    torch.set_num_threads(1)
    model = sf.train(boxes, steps=2, features="none", device="cpu", precision="fp32")
    monkeypatch.setattr(sf.Model, "sample_batch_size", 3)
    expected = {nfe: model.sample(20, seed=0, nfe=nfe) for nfe in (2, 3)}
    torch.set_num_threads(2)
    actual = {nfe: model.sample(20, seed=0, nfe=nfe) for nfe in (2, 3)}
    torch.testing.assert_close(actual, expected, atol=1, rtol=0)
