"""Exports to ONNX, run by ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import straightflow as sf
from straightflow.exports import onnx
from straightflow.models.families.mixture_residual import sizing

PROMPTS = ["a coat", "a bag"] * 4
OPTIONS = {"steps": 3, "batch_size": 2, "precision": "fp32", "progress": False}
OPTIONS |= {"learning_rate": 1e-2, "warmup": 1, "features": "none"}
RNG = np.random.default_rng(0)
STANDALONE_SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
noise = numpy.load("noise.npy")
parts = [session.run(None, {"noise": z})[0] for z in (noise[:1], noise[1:])]
numpy.save("samples.npy", numpy.concatenate(parts))
assert not {"straightflow", "torch"} & set(sys.modules)
"""


def test_normal_cdf_and_quantile_decompositions_match_torch():
    z = torch.linspace(-5, 5, 1001, dtype=torch.float64)
    torch.testing.assert_close(onnx._decompose_ndtr(z), torch.special.ndtr(z), atol=1e-12, rtol=0)
    torch.testing.assert_close(onnx._decompose_ndtri(torch.special.ndtr(z)), z, atol=1e-5, rtol=0)


def test_graph_reproduces_the_samples_in_data_units_without_torch(command, tmp_path):
    data = RNG.normal(1000, 50, (500, 3))
    data[:, 1] = 0.1
    model = sf.train(data, steps=20, out=tmp_path / "run", progress=False)
    command("export", tmp_path / "run", "--format", "onnx", "--out", tmp_path / "model.onnx")
    np.save(tmp_path / "noise.npy", noise := model.make_noise(9, 0).numpy())
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], cwd=tmp_path, check=True)
    reference = np.load(tmp_path / "samples.npy")
    np.testing.assert_allclose(reference, model.sample(noise=noise), atol=1e-3)
    assert (reference[:, 1] == reference.dtype.type(0.1)).all()
    assert sys.prefix.encode() not in (tmp_path / "model.onnx").read_bytes()


def test_renoising_graph_derives_the_same_noise(tmp_path):
    data = RNG.normal(size=200)
    model = sf.train(data, recipe="consistency-training", steps=2, progress=False)
    sf.export(model, tmp_path / "model.onnx")
    noise = model.make_noise(200, 0).numpy()
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"noise": noise})
    np.testing.assert_allclose(actual, model.sample(noise=noise), atol=1e-4)


def test_conditional_image_graph_reproduces_the_samples(
    boxes, convnext_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(sizing, "MIN_CODE_SIZE", 1)
    options = {"features": convnext_file, "precision": "fp32", "width": 8, "batch_size": 4}
    model = sf.train(boxes, cond=np.arange(400) % 2, steps=26, progress=False, **options)
    assert model.spec.network.code_size
    sf.export(model, tmp_path / "model.onnx")
    inputs = {"noise": model.make_noise(8, 0).numpy(), "cond": np.arange(8) % 2}
    (reference,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    assert np.abs(reference.astype(int) - model.sample(**inputs).numpy()).max() <= 1


def test_custom_network_graph_takes_a_dict_condition(tmp_path):
    class DictNetwork(torch.nn.Linear):
        def forward(self, x, t, cond):
            return super().forward(x) * t[:, None] + cond["a"] + cond["b"][:, None]

    cond = {"a": RNG.normal(size=(50, 2)).astype("f4"), "b": np.arange(50)}
    model = sf.train(
        cond["a"], cond=cond, net=DictNetwork(2, 2), recipe="consistency", steps=4, progress=False
    )
    sf.export(model, tmp_path / "model.onnx")
    noise = model.make_noise(50, 0).numpy()
    inputs = {"noise": noise} | {f"cond.{name}": value for name, value in cond.items()}
    (reference,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(reference, model.sample(noise=noise, cond=cond), atol=1e-3)


def test_text_lora_graph_stores_external_weights(text_teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx, "MAX_EMBEDDED_BYTES", 0)
    model = sf.distill(text_teacher(), cond=PROMPTS, lora=2, nfe=1, device="cpu", **OPTIONS)
    sf.export(model, tmp_path / "model.onnx")
    assert {file.name for file in tmp_path.glob("[!.]*")} == {"model.onnx", "model.onnx.data"}
    session, noise = onnxruntime.InferenceSession(tmp_path / "model.onnx"), model.make_noise(8, 0)
    (reference,) = session.run(
        None, {"noise": noise.numpy(), "cond": model.flow.text_encoder.tokenize(PROMPTS).numpy()}
    )
    assert (reference != model.sample(noise=noise, cond=PROMPTS).numpy()).mean() < 1e-3


def test_export_replaces_only_its_own_file_without_overwrite(tmp_path):
    class Network(nn.Linear):
        def forward(self, x, t):
            return super().forward(x)

    data = RNG.normal(size=(50, 1))
    first, second = (
        sf.train(data, net=Network(1, 1), nfe=1, steps=2, progress=False) for _ in range(2)
    )
    (path := tmp_path / "model.onnx").write_bytes(b"user data")
    with pytest.raises(sf.StraightflowError, match="--overwrite"):
        sf.export(first, path)
    assert path.read_bytes() == b"user data"
    sf.export(first, path, overwrite=True)
    sf.export(second, path)
    noise = second.make_noise(4, 0).numpy()
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"noise": noise})
    np.testing.assert_allclose(actual, second.sample(noise=noise), atol=1e-4)
