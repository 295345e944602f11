"""Inversion, interpolation, mixing and inpainting."""

import numpy as np
import pytest
import torch
from PIL import Image

import straightflow as sf
from straightflow import editing
from straightflow.networks import MLP

pytestmark = pytest.mark.xdist_group("editing")  # One worker trains the fixtures' models.


@pytest.fixture(scope="module")
def run_directory(boxes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("flow")
    sf.train(boxes, recipe="flow-matching", steps=300, out=directory, progress=False)
    return directory


@pytest.fixture(scope="module")
def fast_model(boxes):
    return sf.train(boxes, steps=100, features="none", progress=False)


class FlatteningMLP(MLP):
    def forward(self, x, t):
        return super().forward(x.flatten(1), t).view_as(x)


def compute_mean_error(a, b):
    return float((torch.as_tensor(a).float() - torch.as_tensor(b).float()).abs().mean())


def test_inversion_of_a_gaussian_whitens_its_points():
    # The exact flow multiplies noise by the symmetric square root of the covariance. Only training
    # can supply the correlation, as this network has no mixture prior.
    root = np.array([[0.8, 0.6], [0.6, 0.8]])
    data = 10 + 3 * np.random.default_rng(0).normal(size=(20_000, 2)) @ root
    options = {"recipe": "flow-matching", "steps": 800, "batch_size": 512, "progress": False}
    model = sf.train(data, net=MLP(2, 2, width=32, depth=2), **options)
    noise = np.random.default_rng(1).uniform(-1.3, 1.3, (20, 2))
    assert compute_mean_error(editing.invert(model, 10 + 3 * noise @ root), noise) < 0.08


def test_inverted_image_is_reconstructed_from_its_noise(run_directory, boxes):
    model, images = sf.load(run_directory), boxes[:8, ..., None]
    noise = editing.invert(model, images)
    assert compute_mean_error(model.sample(noise=noise, nfe=100, solver="heun"), images) < 3


def test_interpolation_keeps_its_corners(run_directory, boxes):
    images = boxes[:4, ..., None]
    frames = editing.interpolate(sf.load(run_directory), images, 3, nfe=100)
    assert frames.shape == (3, 3, 8, 8, 1)
    assert compute_mean_error(frames[::2, ::2].flatten(0, 1), images) < 5


def test_mix_ranges_from_the_joined_image_to_the_noise_samples(run_directory, boxes):
    model, (top, bottom) = sf.load(run_directory), np.zeros((2, 8, 8, 1), np.uint8)
    top[1:5, 2:6] = bottom[3:7, 2:6] = 255  # Their halves make a third box.
    solver = {"nfe": 100, "solver": "heun"}
    scaled, noised = editing.mix(model, top, bottom, [1, 0], seed=3, nfe=100)
    assert compute_mean_error(scaled[0], np.concatenate([top[:4], bottom[4:]])) < 8
    assert compute_mean_error(noised[0], scaled[0]) < 1
    assert compute_mean_error(scaled[1], model.sample(noise=torch.zeros(1, 1, 8, 8), **solver)) < 1
    assert compute_mean_error(noised[1], model.sample(1, seed=3, **solver)) < 1


def test_slerp_keeps_the_norm_and_handles_parallel_points():
    a, b = torch.nn.functional.normalize(torch.randn(2, 1, 50), dim=2)
    fractions = torch.linspace(0, 1, 5)
    torch.testing.assert_close(editing.slerp(a, b, fractions).norm(dim=1), torch.ones(5))
    torch.testing.assert_close(editing.slerp(a, a, fractions), a.expand(5, -1))
    assert editing.slerp(a, -a, fractions).isfinite().all()


def test_inpainting_recovers_the_masked_row(run_directory, fast_model, boxes):
    # A box's left edge is visible above and below the mask.
    images, mask = boxes[:8, ..., None], np.zeros((8, 8), bool)
    mask[3, :] = True
    for model in (sf.load(run_directory), fast_model):
        painted = editing.inpaint(model, np.where(mask[..., None], 99, images), mask).numpy()
        np.testing.assert_array_equal(painted[:, ~mask], images[:, ~mask])
        assert compute_mean_error(painted[:, mask], images[:, mask]) < 15


def test_inpainting_uses_the_trained_network():
    # The hidden value equals the visible one. This network has no mixture prior to supply that.
    values = np.random.default_rng(0).integers(40, 216, size=(2000, 1, 1, 1), dtype=np.uint8)
    images = np.tile(values, (1, 4, 4, 1))
    model = sf.train(
        images,
        net=FlatteningMLP(16, 16, width=64, depth=2),
        recipe="flow-matching",
        steps=400,
        batch_size=128,
        precision="fp32",
        progress=False,
    )
    mask = np.zeros((4, 4), bool)
    mask[2:] = True
    painted = editing.inpaint(model, np.where(mask[..., None], 0, images[:32]), mask).numpy()
    assert compute_mean_error(painted[:, mask], images[:32, mask]) < 15


def test_non_invertible_model_names_an_invertible_recipe(fast_model, boxes):
    with pytest.raises(sf.StraightflowError, match="--recipe asfm"):
        editing.invert(fast_model, boxes[:1, ..., None])
    strip = editing.interpolate(fast_model, 2, 4, seed=5)
    assert compute_mean_error(strip[0, ::3], fast_model.sample(2, seed=5)) < 1


def test_edit_commands_write_the_expected_shapes(
    command, run_directory, boxes, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name, box in zip("ab", boxes, strict=False):  # Larger than the model's, and in color.
        Image.fromarray(box).resize((32, 32)).convert("RGB").save(f"{name}.png")
    Image.fromarray(boxes[2]).save("mask.png")
    inversion_flags = ("--inversion-nfe", 10)
    command("edit", "invert", run_directory, "a.png", "--out", "z.npy", *inversion_flags)
    command("sample", run_directory, "--noise", "z.npy", "--out", "reloaded.npy")
    for arguments, count in (
        (("mix", run_directory, "a.png", "b.png", "--alphas", 1, 0.5, *inversion_flags), 4),
        (("interpolate", run_directory, "a.png", "b.png", "--frames", 3, *inversion_flags), 3),
        (("interpolate", run_directory, "--grid", "--frames", 3), 9),
        (("inpaint", run_directory, "a.png", "--mask", "mask.png", "--nfe", 1), 1),
    ):
        command("edit", *arguments, "--out", "out.npy")
        assert np.load("out.npy").shape == (count, 8, 8, 1)
    with pytest.raises(SystemExit, match="would change"):
        command("edit", "mix", run_directory, "a.png", "b.png", "--out", "b.png")
