"""What the fitted prior and the codec provide, and a short training run must preserve."""

import numpy as np
import pytest

from straightflow.data import read_data
from straightflow.recipes import RECIPES
from tests.recipes.test_learning import assert_reproduces_uneven_mixture, train


@pytest.mark.parametrize("recipe", ["fast", "flow-matching"])
def test_training_preserves_the_priors_modes(recipe):
    assert_reproduces_uneven_mixture(recipe, steps=600)


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_preserves_the_priors_classes(recipe):
    labels = np.arange(600) % 3
    noise = np.random.default_rng(0).integers(40, size=(600, 4, 4, 3))
    images = (200 * np.eye(3)[labels, None, None] + noise).astype(np.uint8)
    options = {"fake_updates": 2} if recipe == "dmd" else {}
    model = train(images, cond=labels, recipe=recipe, steps=40, features="none", **options)
    colors = model.sample(cond=[0, 1, 2] * 20, seed=0).float().mean((1, 2))
    assert colors.argmax(1).tolist() == [0, 1, 2] * 20


def test_flip_fits_the_prior_to_mirrored_images():
    images = np.zeros((400, 4, 4), np.uint8)
    images[:, :, 0] = 255
    samples = train(images, recipe="flow-matching", steps=5, flip=True).sample(400, nfe=8, seed=0)
    assert samples.float().mean((0, 1, 3)).tolist() == pytest.approx([127, 0, 0, 127], abs=25)


@pytest.mark.parametrize("shape", [(), (1,), (3, 4), (100,)])
def test_arrays_of_any_shape_keep_their_units(shape):
    data = np.random.default_rng(0).normal(1e6, 50, (2000, *shape))
    samples = train(data, steps=60, width=64).sample(2000, seed=0).double()
    assert samples.shape == data.shape
    assert float(samples.mean()) == pytest.approx(1e6, abs=5)
    assert float(samples.std()) == pytest.approx(50, rel=0.15)


@pytest.mark.parametrize("shape", [(1, 28, 28), (5, 30, 46, 3), (5, 1, 3), (2, 3, 100, 70)])
def test_few_images_of_unusual_shapes_keep_their_shape(shape, vgg_file):
    data = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    model = train(data, steps=4, features=vgg_file)
    assert model.sample(3).shape[1:] == read_data(data).shape
