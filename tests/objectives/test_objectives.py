"""For data N(μ, σ²) the exact flow maps x0 to μ + σ·x0. Each objective must learn that."""

import pytest
import torch
from torch import nn

from straightflow import budgets
from straightflow.config.optimizer import OptimizerConfig
from straightflow.couplings import PairMemory, independent, transport
from straightflow.flows import Pair
from straightflow.networks.critics import Critic, PlainCritic, ProjectionHead
from straightflow.networks.mlp import MLP
from straightflow.objectives import Adversarial, Batch, Consistency, Generation, Matching
from straightflow.objectives.adversarial import clip_with_restoring_gradient
from straightflow.objectives.matching import make_knot_time_sampler
from straightflow.objectives.replay import ReplayBuffer
from straightflow.samplers import Sampler, follow, make_time_grid
from straightflow.training import Stage, State, fit

MU = 1.5
SIGMA = 0.5
NOISE = torch.linspace(-2, 2, 41)[:, None]
FLOW_OPTIMIZER = OptimizerConfig(learning_rate=3e-3, decay_fraction=0.8)
CRITIC_OPTIMIZER = OptimizerConfig(learning_rate=3e-3, betas=(0.0, 0.99), decay_fraction=0.0)


def exact_flow(x, t):
    t = t[:, None]
    return MU + (t * SIGMA**2 - (1 - t)) / ((1 - t) ** 2 + (t * SIGMA) ** 2) * (x - t * MU)


def make_state(knots=()):
    return State(MLP(1, 1, width=32, depth=2, knots=knots))


def train_flow(state, step_count, *stages):
    def draw_batch(count):
        return MU + SIGMA * torch.randn(count, 1), None

    for _ in fit(state, stages, draw_batch, budgets.steps(step_count)):
        pass
    return state.average


def compute_error(flow, step_count):
    return float(
        (follow(flow, NOISE, make_time_grid(step_count)) - (MU + SIGMA * NOISE)).abs().mean()
    )


def test_the_oracle_is_exact_but_not_straight():
    assert compute_error(exact_flow, 1000) < 2e-3
    assert compute_error(exact_flow, 2) > 0.25


def test_matching_learns_the_exact_velocity():
    flow = train_flow(
        make_state(), 800, Stage("", Matching(), batch_size=512, optimizers=[FLOW_OPTIMIZER])
    )
    assert compute_error(flow, 100) < 0.03
    for time in (0.1, 0.5, 0.9):
        t = torch.full((len(NOISE),), time)
        x = time * MU + ((1 - time) ** 2 + (time * SIGMA) ** 2) ** 0.5 * NOISE
        assert (flow(x, t) - exact_flow(x, t)).abs().mean() < 0.06


def test_matching_on_transport_pairs_is_straight():
    stage = Stage("", Matching(), transport, batch_size=128, optimizers=[FLOW_OPTIMIZER])
    assert compute_error(train_flow(make_state(), 500, stage), 1) < 0.04


@pytest.mark.parametrize(
    ("segments", "teacher"), [(1, exact_flow), (2, exact_flow), (3, exact_flow), (2, None)]
)
def test_consistency_learns_the_exact_map_in_one_call_a_segment(segments, teacher):
    knots = make_time_grid(segments)[:-1]
    gap = (0.1, 0.03)
    floor = 0.03 if teacher else None
    objective = Consistency(
        segments, gap, teacher=teacher, floor=floor, times=make_knot_time_sampler(knots, 0.1)
    )
    optimizers = [OptimizerConfig(learning_rate=1.5e-3, decay_fraction=0.8)]
    batch_size = 256 if teacher else 512
    stage = Stage("", objective, batch_size=batch_size, optimizers=optimizers, ema_decay=0.98)
    step_count = 1200 if teacher and segments > 1 else 2000
    assert compute_error(train_flow(make_state(knots[1:]), step_count, stage), segments) < 0.04


def test_consistency_from_a_late_start_learns_the_exact_map():
    def compute_std(t):
        return ((1 - t) ** 2 + (t * SIGMA) ** 2) ** 0.5

    times = make_time_grid(2, 0.4)
    objective = Consistency(2, (0.2, 0.03), teacher=exact_flow, floor=0.03, start=0.4)
    optimizers = [OptimizerConfig(learning_rate=3e-3, decay_fraction=0.8)]
    stage = Stage("", objective, batch_size=256, optimizers=optimizers, ema_decay=0.98)
    flow = train_flow(make_state(times[1:-1]), 600, stage)
    start = 0.4 * MU + compute_std(0.4) * NOISE
    assert (follow(flow, start, times) - (MU + SIGMA * NOISE)).abs().mean() < 0.03
    assert (follow(exact_flow, start, times) - (MU + SIGMA * NOISE)).abs().mean() > 0.06


def test_asfm_straightens_the_flow():
    state = make_state()

    def generate(x0, cond):
        return follow(state.average, x0, make_time_grid(32))

    objective = Adversarial(Matching(), PlainCritic(1, 32), 0.1, "hinge", resample_fakes=True)
    memory = PairMemory(generate, torch.empty(256, 1), batch_count=16, refresh_interval=20)
    stages = (
        Stage("", Matching(), share=0.5, batch_size=512, optimizers=[FLOW_OPTIMIZER]),
        Stage("", objective, memory, 0.5, 256, [OptimizerConfig(1e-3), CRITIC_OPTIMIZER]),
    )
    assert compute_error(train_flow(state, 1000, *stages), 1) < 0.05


@pytest.mark.parametrize(("loss", "step_count"), [("logistic", 900), ("hinge", 1500)])
def test_a_critic_turns_two_euler_steps_into_the_exact_map(loss, step_count):
    objective = Adversarial(Generation(Sampler()), PlainCritic(1, 64), loss=loss)
    optimizers = [
        OptimizerConfig(1e-4, betas=(0.0, 0.99), delay_steps=50, decay_fraction=1.0),
        CRITIC_OPTIMIZER,
    ]
    stages = (
        Stage("", Matching(), share=0.3, batch_size=256, optimizers=[FLOW_OPTIMIZER]),
        Stage("", objective, share=0.7, batch_size=256, optimizers=optimizers, ema_decay=0.99),
    )
    assert compute_error(train_flow(make_state(), step_count, *stages), 2) < 0.08


def test_regression_distills_a_solver_into_a_sampler():
    memory = PairMemory(
        lambda x0, cond: follow(exact_flow, x0, make_time_grid(200)), torch.empty(128, 1), 8, None
    )
    stage = Stage("", Generation(Sampler(), regress=True), memory, optimizers=[FLOW_OPTIMIZER])
    assert compute_error(train_flow(make_state(), 300, stage), 2) < 0.02


def make_constant_time_sampler(time):
    return lambda u: torch.full_like(u, time)


@pytest.mark.parametrize(
    ("time", "boundary", "endpoint", "velocity"),
    [
        (0.2, 1.0, (0.3 * 0.2 - (0.1 + 0.2 * 0.3)) ** 2, 2 * 0.1**2),
        (0.45, 1.0, (0.05 * 0.45 - 0.05) ** 2, 0),  # s stops at the segment's end.
        (0.5, 1.0, (0.5 * 0.5 - (0.1 + 0.4 * 0.6)) ** 2, 2 * 0.1**2),  # A knot starts a segment.
        (0.2, 0.0, (0.3 * 0.2 - 0.3) ** 2, 0),  # Past the boundary the target is x_T.
    ],
)
def test_consistency_terms_match_the_closed_form(time, boundary, endpoint, velocity):
    objective = Consistency(
        2, gap=0.1, alpha=2.0, boundary=boundary, times=make_constant_time_sampler(time)
    )
    pair = Pair(torch.zeros(3, 2), torch.ones(3, 2))
    losses = objective(lambda x, t: t[:, None].expand_as(x), pair).losses
    assert float(losses["endpoint"]) == pytest.approx(endpoint, abs=1e-6)
    assert float(losses["velocity"]) == pytest.approx(velocity, abs=1e-6)


def test_consistency_shares_dropout_masks():
    dropout = nn.Dropout(0.5)
    pair = independent(torch.randn(64, 8))
    losses = Consistency(alpha=1.0)(lambda x, t: dropout(torch.ones_like(x)), pair).losses
    assert losses["velocity"] == 0


@pytest.mark.parametrize("arguments", [{"boundary": 5}, {"gap": 0}, {"segments": 0}, {"alpha": -1}])
def test_consistency_names_an_invalid_argument(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Consistency(**arguments)


@pytest.mark.parametrize("objective", [Matching(), Consistency(), Generation(Sampler(), True)])
def test_conditions_reach_the_flow(objective):
    x0, x1 = torch.randn(2, 16, 3, 5)
    assert objective(lambda x, t, cond: cond, Pair(x0, x1, x1 - x0)).loss < 1e-4


def test_the_critic_receives_real_data_and_clipped_estimates():
    critic = PlainCritic(1)
    head_inputs = []
    critic.heads[0].register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0]))
    objective = Adversarial(Generation(Sampler()), critic, bound=1.0)
    pair = Pair(torch.zeros(4, 1), torch.zeros(4, 1))
    objective.critic_losses(lambda x, t: x + 3, Batch(pair, torch.full((4, 1), 0.5)))
    assert head_inputs[0].flatten().tolist() == [0.5] * 4 + [1.0] * 4


@pytest.mark.parametrize(("sign", "expected"), [(1, [0, 1, 0, 1]), (-1, [-1, -1, 0, 0])])
def test_values_beyond_the_margin_keep_only_inward_gradients(sign, expected):
    x = torch.tensor([-1.5, 0.0, 1.05, 1.5], requires_grad=True)
    (sign * clip_with_restoring_gradient(x, 1.0)).sum().backward()
    assert x.grad.tolist() == expected


def test_segment_weights_sum_reduction_and_boundary_schedule():
    pair = Pair(torch.zeros(3, 4), torch.ones(3, 4))
    options = {
        "gap": 0.1,
        "times": make_constant_time_sampler(0.6),
        "boundary_from": 0.5,
        "alpha": 0,
    }
    objective = Consistency(2, weights=[9, 3], reduction="sum", **options)

    def compute_loss(progress):
        return float(objective(lambda x, t: 0 * x, pair, progress).loss)

    assert compute_loss(0.4) == pytest.approx(3 * 4 * 0.4**2 / 2)  # The target is the true end.
    assert compute_loss(0.5) == pytest.approx(3 * 4 * 0.1**2 / 2)


@pytest.mark.parametrize(("time", "expected"), [(0.1, 0.1 * 7 + 0.9), (0.7, 0.7 * 7 + 0.3)])
def test_integrate_to_end_gives_an_estimate_at_time_1(time, expected):
    pair = Pair(torch.zeros(1, 1), torch.full((1, 1), 7.0))
    output = Consistency(3, times=make_constant_time_sampler(time), integrate_to_end=True)(
        lambda x, t: 0 * x + 1, pair
    )
    assert float(output.estimate) == pytest.approx(expected)


@pytest.mark.parametrize(("distance", "expected"), [(2.0, 4.0), (50.0, 10.0), (1e-4, 0.01)])
def test_the_adaptive_weight_matches_the_two_gradients_within_its_limits(distance, expected):
    class Constant(nn.Linear):
        def forward(self, x, t):
            return self.weight.expand_as(x)

    flow = Constant(1, 1)
    critic = Critic([ProjectionHead(nn.Identity(), nn.Identity())])
    nn.init.zeros_(flow.weight)
    objective = Adversarial(
        Matching(make_constant_time_sampler(0.0)), critic, loss="hinge", adaptive=True
    )
    losses = objective(flow, Pair(torch.zeros(1, 1), torch.full((1, 1), distance))).losses
    losses["adversarial"].backward()
    assert float(-flow.weight.grad) == pytest.approx(expected)


def test_replay_returns_the_oldest_estimates_with_their_labels():
    replay = ReplayBuffer(6, (), has_labels=True)
    for step in range(5):
        labels = torch.tensor([2 * step, 2 * step + 1])
        replay.add(labels.float(), labels)
        x, labels = replay.draw(4)
        assert x.tolist() == labels.tolist()
    assert labels.tolist() == [4, 5, 6, 7]


def make_nested_condition(row_count):
    rows = torch.arange(row_count)
    return {"image": rows.byte().view(-1, 1, 1), "state": {"position": rows[:, None].float()}}


def test_split_divides_nested_conditions_among_ranks():
    rows = torch.arange(16.0)[:, None]
    pair = Pair(rows[:8], rows[:8], make_nested_condition(8))
    batch = Batch(pair, rows, make_nested_condition(16), 0.5)
    first, second = batch.split(2, 1, 2)
    assert first.pair.cond["image"].dtype == torch.uint8
    assert first.pair.cond["image"].flatten().tolist() == [2, 3]
    assert second.cond["state"]["position"].flatten().tolist() == [12, 13, 14, 15]
    assert torch.equal(second.real, second.cond["state"]["position"])
    assert second.progress == 0.5
    assert Batch(Pair(rows, rows), rows).split(8)[1].pair.cond is None


def test_the_critic_encodes_real_and_fake_nested_conditions_in_order():
    conditions = []
    critic = PlainCritic(1, condition_size=1)
    critic.encode_condition = lambda cond: conditions.append(cond) or cond["state"]["position"]
    pair = Pair(torch.zeros(2, 1), torch.zeros(2, 1), make_nested_condition(2))
    batch = Batch(pair, torch.ones(3, 1), make_nested_condition(3))
    losses = Adversarial(Matching(), critic).critic_losses(lambda x, t, cond: x, batch)
    assert losses["critic"].isfinite()
    assert conditions[0]["image"].flatten().tolist() == [0, 1, 2, 0, 1]


@pytest.mark.parametrize("progress", [0.2, 0.8])
def test_boundary_schedule_gives_the_same_losses_for_progress_on_the_device(progress):
    objective = Consistency(2, gap=(0.2, 0.02), alpha=1.0, boundary=0.9, boundary_from=0.5)
    pair = Pair(torch.randn(64, 2), torch.randn(64, 2))

    def compute_losses(progress):
        torch.manual_seed(0)
        return objective(lambda x, t: x.sin() * t[:, None], pair, progress).losses

    torch.testing.assert_close(compute_losses(torch.tensor(progress)), compute_losses(progress))
