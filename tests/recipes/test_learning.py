"""What each recipe learns through ``sf.train``. An untrained network fails every test here."""

import numpy as np
import pytest
import scipy.stats
import torch

import straightflow as sf
from straightflow.networks import MLP
from straightflow.recipes import RECIPES

MAIN_RECIPES = ["fast", "consistency", "asfm", "flow-matching"]
PAIR_RECIPES = ["fast", "asfm", "reflow"]
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def train(data, **settings):
    return sf.train(data, progress=False, **{"device": "cpu"} | settings)


def assert_reproduces_uneven_mixture(recipe, **settings):
    rng = np.random.default_rng(0)
    weights = [0.6, 0.3, 0.1]
    sigma = 10
    modes = np.array([[1000, -50], [1200, -30], [1060, 150]])
    data = modes[rng.choice(3, 2000, p=weights)] + rng.normal(0, sigma, (2000, 2))
    settings |= {"pair_memory_batches": 32} if recipe in ("fast", "asfm") else {}
    model = train(data, recipe=recipe, **settings)
    samples = model.sample(5000, nfe=64 if recipe == "flow-matching" else 2, seed=0).numpy()
    distances = np.linalg.norm(samples[:, None] - modes, axis=2) / sigma
    assert (distances.min(1) < 3).mean() > 0.9
    for index, weight in enumerate(weights):
        assert (distances.argmin(1) == index).mean() == pytest.approx(weight, abs=0.04)
        assert samples[distances[:, index] < 4].std(0) == pytest.approx([sigma, sigma], rel=0.3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("recipe", "steps"), [("consistency", 2500), ("asfm", 1200)])
def test_two_steps_from_pure_noise_learn_an_uneven_mixture(recipe, steps, device):
    assert_reproduces_uneven_mixture(recipe, steps=steps, device=device)


@pytest.mark.usefixtures("single_gaussian_prior")
@pytest.mark.parametrize("device", DEVICES)
def test_flow_matching_learns_an_uneven_mixture_that_the_prior_lacks(device):
    assert_reproduces_uneven_mixture("flow-matching", steps=600, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_fast_learns_an_uneven_mixture_without_a_prior(device):
    assert_reproduces_uneven_mixture("fast", net=MLP(2, 2, width=64), steps=1800, device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", MAIN_RECIPES)
def test_short_image_run_improves_on_the_untrained_model(recipe, device, boxes):
    def draw_samples(steps):
        model = train(boxes, recipe=recipe, steps=steps, width=32, features="none", device=device)
        return model.sample(400, nfe=16 if recipe == "flow-matching" else 2, seed=0)

    def compute_nearest_box_distance(images):
        real = torch.tensor(boxes).flatten(1).float()
        return torch.cdist(images.flatten(1).float(), real, p=1).min(1).values.mean() / 64 / 255

    trained = draw_samples(1000 if recipe in ("consistency", "asfm") else 400)
    assert (trained.shape, trained.dtype) == ((400, 8, 8, 1), torch.uint8)
    untrained_distance = compute_nearest_box_distance(draw_samples(1))
    assert compute_nearest_box_distance(trained) < 0.7 * untrained_distance
    assert float(trained.float().std(0).mean()) == pytest.approx(boxes.std(0).mean(), rel=0.2)


@pytest.mark.usefixtures("single_gaussian_prior")
@pytest.mark.parametrize("recipe", ["fast", "consistency", "asfm"])
def test_learned_samples_are_no_worse_with_more_calls(recipe):
    data = np.random.default_rng(0).exponential(size=(4000, 1))
    options = {} if recipe == "consistency" else {"pair_memory_batches": 16}
    if recipe == "fast":  # It would start from the Gaussian too late to correct it.
        options["net"] = MLP(1, 1, width=32)
    model = train(data, recipe=recipe, steps=400, **options)
    calls = []
    model.flow.net.register_forward_hook(lambda *_: calls.append(1))

    def compute_distance(nfe):
        calls.clear()
        samples = model.sample(2000, nfe=nfe, seed=0).numpy().ravel()
        assert len(calls) == nfe
        return scipy.stats.wasserstein_distance(samples, data.ravel())

    trained_distance = compute_distance(2)
    assert trained_distance < 0.15  # A Gaussian's distance is 0.3.
    assert compute_distance(1) != trained_distance
    sampling_error = 0.02
    assert max(map(compute_distance, (3, 8, 32))) < 1.05 * trained_distance + sampling_error


@pytest.mark.usefixtures("single_gaussian_prior")
@pytest.mark.parametrize("recipe", RECIPES)
def test_mlp_learns_the_mean_of_each_class(recipe):
    labels = np.arange(3000) % 3
    class_means = np.array([1.0, -1.0, 0.0])
    points = np.random.default_rng(0).normal(class_means[labels], 1.0)
    names = np.array(["right", "left", "middle"])
    options = {"pair_memory_batches": 8, "solver_nfe": 8} if recipe in PAIR_RECIPES else {}
    # The label embedding and the modulation both start at zero, and take many steps to grow.
    options |= {} if recipe in ("flow-matching", "ot-cfm") else {"pretraining": 0.7}
    # consistency-training is too noisy at the higher learning rate.
    options |= (
        {"steps": 700}
        if recipe == "consistency-training"
        else {"steps": 300, "learning_rate": 0.01}
    )
    model = train(points, cond=names[labels], recipe=recipe, **options)
    samples = model.sample(cond=list(names) * 1000, seed=0)
    assert samples.view(-1, 3).mean(0).tolist() == pytest.approx(class_means.tolist(), abs=0.35)


@pytest.mark.usefixtures("single_gaussian_prior")
def test_unet_learns_to_generate_the_requested_class():
    labels = np.arange(300) % 3
    noise = np.random.default_rng(0).integers(100, 120, size=(300, 4, 4, 3))
    # At a high contrast, x_t would reveal the class and the network could ignore the label.
    images = (30 * np.eye(3)[labels, None, None] + noise).astype(np.uint8)
    model = train(images, cond=labels, recipe="flow-matching", steps=250, width=16)
    colors = model.sample(cond=[0, 1, 2] * 20, nfe=8, seed=0).float().mean((1, 2))
    assert colors.argmax(1).tolist() == [0, 1, 2] * 20


@pytest.mark.usefixtures("single_gaussian_prior")
def test_network_learns_more_classes_than_the_prior_has_components():
    rng = np.random.default_rng(0)
    labels = np.arange(800) % 80
    values = rng.permutation(80)[labels] + rng.normal(0, 0.5, 800)
    model = train(values, cond=labels + 1, recipe="flow-matching", steps=600)
    samples = model.sample(cond=labels + 1, nfe=16, seed=0).numpy()
    assert np.corrcoef(samples, values)[0, 1] > 0.98


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "consistency", "path": "vp"},
        {"recipe": "consistency", "next_point": "data", "target": "ema", "nfe": 3},
        {"recipe": "consistency", "gan": 0.3},
        {"recipe": "consistency-training"},
        {"recipe": "reflow", "rectifications": 3, "solver": "heun", "pair_memory_batches": 16},
    ],
    ids=str,
)
def test_recipe_variants_learn_a_gaussian(options):
    quantiles = torch.special.ndtri(torch.linspace(5e-4, 1 - 5e-4, 1000)).numpy()
    model = train(5 + 2 * quantiles[:, None], steps=700, **options)
    for nfe in (None, 8):
        samples = model.sample(5000, seed=0, nfe=nfe)
        assert float(samples.mean()) == pytest.approx(5, abs=0.25)
        assert float(samples.std()) == pytest.approx(2, rel=0.12)


def test_flip_trains_the_network_on_mirrored_images():
    class FlatNetwork(MLP):
        def forward(self, x, t):
            return super().forward(x.flatten(1), t).view_as(x)

    images = np.zeros((200, 4, 4), np.uint8)
    images[:, :, 0] = 255
    net = FlatNetwork(16, 16, width=64, depth=1)
    model = train(images, net=net, recipe="flow-matching", steps=300, flip=True)
    column_means = model.sample(400, nfe=16, seed=0).float().mean((0, 1, 3))
    assert column_means.tolist() == pytest.approx([127, 0, 0, 127], abs=25)
