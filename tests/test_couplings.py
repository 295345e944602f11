from itertools import permutations

import torch

from straightflow.couplings import PairMemory, add_condition_dropout, independent, transport
from straightflow.flows import NULL_LABEL


def test_transport_is_the_minimum_cost_assignment_and_keeps_conditions():
    x1 = torch.randn(5, 2, 3)
    cond = torch.zeros(5, dtype=torch.long)
    pair = transport(x1, cond)
    assert pair.x1 is x1
    assert pair.cond is cond
    costs = [(pair.x0[list(order)] - x1).square().sum() for order in permutations(range(5))]
    assert costs[0] == min(costs)


def test_transport_leaves_the_noise_of_each_condition_standard_normal():
    labels = torch.arange(1000) % 2
    x1 = torch.randn(1000, 1) + 10 * labels[:, None]
    for cond in (labels, {"position": labels[:, None].float()}):
        x0 = transport(x1, cond).x0[labels == 0]
        assert x0.mean().abs() < 0.15
        assert torch.cat([x0, x1[labels == 0]], 1).T.corrcoef()[0, 1] > 0.98


def test_memory_generates_as_many_batches_as_the_papers_table_3():
    real = torch.zeros(1, 1)
    memory = PairMemory(lambda x0, cond: x0, real, batch_count=128, refresh_interval=100)
    for _ in range(50_001):
        memory(real)
    assert memory.generated_count == 627


def test_memory_evicts_the_oldest_batch_and_keeps_rows_aligned():
    real = torch.zeros(64, 1)
    memory = PairMemory(
        lambda x0, cond: x0 + cond, real, batch_count=3, refresh_interval=1, cond=real
    )
    for step in range(10):
        pair = memory(real, real + step)
        torch.testing.assert_close(pair.x1 - pair.x0, pair.cond)
        assert set(pair.cond.flatten().tolist()) == set(range(max(0, step - 2), step + 1))


def test_memory_stores_each_condition_leaf_in_its_own_dtype_and_restores_it():
    def make_condition(value):
        image = torch.full((8, 2, 2), value, dtype=torch.uint8)
        return {"image": image, "state": {"label": torch.full((8,), value)}}

    def make_memory():
        def generate(x0, cond):
            return cond["state"]["label"][:, None].float()

        return PairMemory(generate, real.half(), 3, None, make_condition(0))

    real = torch.zeros(8, 1)
    memory = make_memory()
    for value in (1, 2, 3):
        memory(real, make_condition(value))
    state = memory.state_dict()
    assert list(state) == ["x0", "x1", "cond_0", "cond_1", "call_count", "generated_count"]
    restored = make_memory()
    restored.load_state_dict(state, assign=True)
    pair = restored(real, make_condition(9))
    torch.testing.assert_close(pair.cond["state"]["label"], pair.x1[:, 0].long())
    torch.testing.assert_close(pair.cond["image"][:, 0, 0], pair.x1[:, 0].byte())
    assert set(pair.x1.flatten().tolist()) <= {1, 2, 3}


def test_condition_dropout_masks_whole_rows():
    tokens = torch.ones(2000, 3, dtype=torch.long)
    pair = add_condition_dropout(independent, 0.25)(torch.zeros(2000, 1), tokens)
    is_masked = pair.cond == NULL_LABEL
    assert torch.equal(is_masked.any(1), is_masked.all(1))
    assert 0.2 < is_masked.double().mean() < 0.3
