"""``sf.evaluate`` and the eval command."""

import json
import os

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch_fidelity import calculate_metrics
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

import straightflow as sf
from straightflow.config import DataConfig
from straightflow.data import read_data
from straightflow.data.outputs import write_samples
from straightflow.metrics.distances import make_fixed_permutation
from straightflow.models.families.mixture_residual.flow import MixtureResidualFlow

TINY_TRANSFORMER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TINY_TRANSFORMER |= {"num_attention_heads": 2}


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dinov2")
    transformers.Dinov2Model(transformers.Dinov2Config(**TINY_TRANSFORMER)).save_pretrained(
        directory
    )
    return directory


def evaluate(source, data, **settings):
    return sf.evaluate(source, data, progress=False, **settings)


def save_random_inception(path, images):
    """Save random weights, with batch norms and logits fitted so that images differ in both."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: None)
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        net = FeatureExtractorInceptionV3("", ["2048"], "unused")
    for module in net.modules():
        module.momentum = 1.0
    features = net.train()(torch.tensor(images).permute(0, 3, 1, 2))[0]
    directions = torch.linalg.pinv(features).T
    net.fc.weight[: len(images)] = 8 * directions
    torch.save(net.state_dict(), path)


def test_fid_and_inception_score_match_torch_fidelity(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = np.random.default_rng(0).integers(256, size=(32, 4, 4, 3), dtype=np.uint8)
    images = images.repeat(8, 1).repeat(8, 2)
    write_samples(images[:20], tmp_path / "fake", is_image=True)
    write_samples(images[20:] // 2, tmp_path / "real", is_image=True)
    save_random_inception(tmp_path / "w.pth", images[:20:2])
    options = {"cache": False, "cuda": False, "feature_extractor_weights_path": "w.pth"}
    options["save_cpu_ram"] = True  # It otherwise starts eight processes, which each import torch.
    expected = calculate_metrics(input1="fake", input2="real", fid=True, isc=True, **options)

    actual = evaluate("fake", "real", features="inception", weights="w.pth")
    assert actual["frechet"] == pytest.approx(expected["frechet_inception_distance"], rel=1e-3)
    assert actual["inception_score"] == pytest.approx(expected["inception_score_mean"], rel=1e-3)
    assert actual["frechet"] > 10
    assert actual["inception_score"] > 1.2
    assert "fid" not in actual
    assert "w.pth" in actual["features"]


def test_plain_data_is_scored_in_its_own_units():
    real, fake = np.random.default_rng(0).normal([1e6, 0], [50, 0.01], (2, 20_000, 2))
    scores = evaluate(fake + np.array([30, 0]), real)
    assert scores["frechet"] == pytest.approx(30**2, rel=0.1)
    assert scores["features"] == "raw values"
    assert scores["samples"] == scores["references"] == 20_000
    assert evaluate(fake * [1, 5], real, n=2000)["precision"] < 0.7


def test_model_that_copies_its_data_is_reported(command, dinov2, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(16, 4, 4), dtype=np.uint8).repeat(2, 1).repeat(2, 2)
    np.save(tmp_path / "few.npy", images)
    sf.train(images, out=tmp_path / "run", recipe="flow-matching", steps=1, nfe=8, progress=False)
    examples = torch.tensor(images).flatten(1) / 127.5 - 1

    def compute_empirical_velocity(flow, x, t, cond=None):
        """The exact flow to the 16 images, each of whose samples is a copy."""
        points, t, targets = x.flatten(1), t[:, None], examples.to(x.device)
        logits = (t * points @ targets.T - (t * targets.norm(dim=1)) ** 2 / 2) / (1 - t) ** 2
        return ((logits.softmax(1) @ targets - points) / (1 - t)).view_as(x)

    monkeypatch.setattr(MixtureResidualFlow, "forward", compute_empirical_velocity)
    arguments = ("eval", tmp_path / "run", tmp_path / "few.npy", "--weights", dinov2, "-n", 50)
    scores = json.loads(command(*arguments, "--json", "--sweep", 1, 8))
    assert scores["copies"] > 0.8
    assert scores["sweep"][1]["frechet"] == scores["frechet"] < scores["sweep"][0]["frechet"]
    grid = np.asarray(Image.open(tmp_path / "run/neighbours.png"), float)
    samples, neighbors = np.split(grid, 2)
    assert np.abs(samples - neighbors).mean() < 8
    assert "copy the data" in command(*arguments)
    unrelated = rng.integers(256, size=(50, 8, 8), dtype=np.uint8)
    assert evaluate(unrelated, images, features="raw")["copies"] == 0


def test_table_columns_are_matched_by_name(command, tmp_path):
    rows = np.random.default_rng(0).normal([0, 100], size=(200, 2))
    for name, header, values in (
        ("xy", "x,y", rows),
        ("yx", "y,x", rows[:, ::-1]),
        ("xz", "x,z", rows),
    ):
        np.savetxt(tmp_path / f"{name}.csv", values, delimiter=",", header=header, comments="")
    scores = json.loads(command("eval", tmp_path / "xy.csv", tmp_path / "yx.csv", "--json"))
    assert scores["frechet"] < 1e-3
    command("train", tmp_path / "xy.csv", "--out", tmp_path / "run", "--steps", 2)
    scores = json.loads(command("eval", tmp_path / "run", tmp_path / "yx.csv", "--json"))
    assert scores["frechet"] < 1
    with pytest.raises(SystemExit, match="'y'"):
        command("eval", tmp_path / "xy.csv", tmp_path / "xz.csv")


@pytest.mark.parametrize("samples_name", ["samples.npz", "samples.npy"])
def test_key_selects_the_array_of_the_data_and_of_samples_with_keys(
    command, tmp_path, samples_name
):
    points = np.random.default_rng(0).normal(size=(200, 2))
    np.savez(tmp_path / "data.npz", other=points - 9, points=points)
    np.savez(tmp_path / "samples.npz", other=points + 9, points=points)
    np.save(tmp_path / "samples.npy", points)
    paths = tmp_path / samples_name, tmp_path / "data.npz"
    assert json.loads(command("eval", *paths, "--key", "points", "--json"))["frechet"] < 1e-3


def test_gray_samples_are_scored_in_color_against_color_data(command, boxes, tmp_path):
    color_samples = boxes[:40, ..., None].repeat(3, 3)
    color_data = boxes[40:80, ..., None] // np.array([1, 2, 4], np.uint8)
    np.save(tmp_path / "gray.npy", boxes[:40])
    np.save(tmp_path / "color.npy", color_data)
    paths = tmp_path / "gray.npy", tmp_path / "color.npy"
    actual = json.loads(command("eval", *paths, "--features", "raw", "--json"))
    expected = evaluate(color_samples, color_data, features="raw")
    assert actual["frechet"] == pytest.approx(expected["frechet"])


def test_global_tf32_setting_changes_no_score_and_is_restored(dinov2, boxes):
    backends = torch.backends
    operations = backends, backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv
    expected = evaluate(boxes[:20], boxes[20:40], weights=dinov2)
    initial_precisions = [operation.fp32_precision for operation in operations]
    backends.fp32_precision = "tf32"
    try:
        precisions = [operation.fp32_precision for operation in operations]
        actual = evaluate(boxes[:20], boxes[20:40], weights=dinov2)
        assert [operation.fp32_precision for operation in operations] == precisions
    finally:
        backends.fp32_precision = initial_precisions[0]
    assert [operation.fp32_precision for operation in operations] == initial_precisions
    assert actual["frechet"] == pytest.approx(expected["frechet"], rel=1e-3)


def test_references_are_cached_by_content(dinov2, boxes, tmp_path, capsys):
    def evaluate_and_detect_cache_miss():
        scores = sf.evaluate(boxes[:40], tmp_path / "data.npy", weights=dinov2)
        return scores["frechet"], "Computing the features" in capsys.readouterr().err

    np.save(tmp_path / "data.npy", boxes[40:80])
    distance, is_cache_miss = evaluate_and_detect_cache_miss()
    assert is_cache_miss
    assert evaluate_and_detect_cache_miss() == (distance, False)
    np.save(tmp_path / "data.npy", 255 - boxes[40:80])
    assert evaluate_and_detect_cache_miss()[0] > 2 * distance
    for entry in os.scandir(os.environ["STRAIGHTFLOW_CACHE"]):
        os.truncate(entry, 20)
    assert evaluate_and_detect_cache_miss()[1]


def test_large_samples_are_scored_at_their_own_size(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(3, 130, 140, 3), dtype=np.uint8)
    write_samples(images, tmp_path / "large", is_image=True)
    assert evaluate(tmp_path / "large", images, features="raw")["frechet"] < 1e-6


@pytest.fixture
def clip(tmp_path):
    tokens = ["<|startoftext|>", "<|endoftext|>", "a</w>", "b</w>"]
    tokenizer = transformers.CLIPTokenizer(
        vocab={token: i for i, token in enumerate(tokens)}, merges=[]
    )
    image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor = transformers.CLIPProcessor(image_processor, tokenizer)
    text = TINY_TRANSFORMER | {"vocab_size": 4, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.CLIPConfig(
        text_config=text, vision_config=TINY_TRANSFORMER | {"image_size": 32}
    )
    net = transformers.CLIPModel(config).eval()
    for component in (processor, net):
        component.save_pretrained(tmp_path / "clip")
    return net, processor


def test_clip_score_is_the_mean_cosine_of_each_image_and_its_prompt(tmp_path, boxes, clip):
    net, processor = clip
    (tmp_path / "prompts.txt").write_bytes("\ufeffa\r\nb a\r\na\r\nb a\r\n\r\n".encode())

    options = {
        "features": "raw",
        "prompts": tmp_path / "prompts.txt",
        "clip": str(tmp_path / "clip"),
    }
    scores = evaluate(boxes[:4], boxes, **options)
    color_images = boxes[:4, ..., None].repeat(3, 3)
    inputs = processor(
        text=["a", "b a"] * 2, images=list(color_images), padding=True, return_tensors="pt"
    )
    cosines = net(**inputs).logits_per_image.diagonal() / net.logit_scale.exp()
    assert scores["clip_score"] == pytest.approx(cosines.mean().item(), abs=1e-5)
    assert scores["conditions"] == 2
    with pytest.raises(sf.StraightflowError, match="4 prompts for 5 samples"):
        evaluate(boxes[:5], boxes, **options)


@pytest.fixture
def coco(tmp_path, boxes):
    """Six images of several sizes, with two captions each, laid out as COCO ships."""
    for directory in ("annotations", "val2017"):
        (tmp_path / directory).mkdir()
    for index in range(6):
        Image.fromarray(boxes[index]).resize((20 + index, 24)).save(
            tmp_path / f"val2017/{index}.jpg"
        )
    images = [{"id": 10 - index, "file_name": f"{index}.jpg"} for index in range(6)]
    annotations = [
        {"id": 99 - i, "image_id": 10 - i % 6, "caption": "a " * i + "b\n"} for i in range(12)
    ]
    path = tmp_path / "annotations/captions_val2017.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations}))
    return path


def test_text_model_is_scored_on_the_captions_of_coco(text_teacher, coco, clip, tmp_path):
    captions = read_data(coco).captions()
    assert captions == ["a " * i + "b" for i in range(6, 12)]
    model = sf.load(text_teacher())
    options = {"features": "raw", "clip": str(tmp_path / "clip")}
    scores = evaluate(model, coco, protocol="coco-5k", n=6, **options)
    prompts = [captions[index] for index in make_fixed_permutation(6)]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    samples = model.sample(cond=prompts, seed=0)
    saved = evaluate(samples, coco, size=16, prompts=tmp_path / "prompts.txt", **options)
    for name in ("frechet", "clip_score", "mss"):
        assert scores[name] == pytest.approx(saved[name], rel=1e-4)

    options["clip"] = "none"
    scores = evaluate(model, coco, protocol="coco-30k", n=12, size=8, per_prompt=4, **options)
    assert scores["conditions"] == 3
    assert "clip_score" not in scores
    small = read_data(model.sample(cond=prompts[:3] * 4, seed=0), DataConfig(size=8)).values
    assert scores["frechet"] == pytest.approx(evaluate(small, coco, size=8, **options)["frechet"])


class MaliciousPickle:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((9, 6, 6), {}, r"\(6, 6, 1\).*8×8.*--size 6"),
        ((9, 8, 6), {}, "data of that shape"),
        ((1, 8, 8), {}, "1 sample"),
        ((9, 8, 8), {"n": 10}, "only 9"),
        ((9, 8, 8), {"nfe": 4}, "for a model"),
        ((9, 8, 8), {"features": "best"}, "unknown"),
        ((9, 8, 8), {"weights": "missing"}, "not a directory"),
        ((9, 8, 8), {"weights": "."}, "DINOv2"),
        ((9, 8, 8), {"features": "sscd"}, "--weights"),
        ((9, 8, 8), {"features": "inception", "weights": "missing.pth"}, "does not exist"),
        ((9, 8, 8), {"features": "inception", "weights": "pickle.pth"}, "could run code"),
        ((9, 8, 8), {"features": "inception", "weights": "other.pth"}, "not torch-fidelity's"),
        ((9, 8, 8), {"features": "resnet18", "weights": "other.pth"}, "another network"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(
    shape, settings, message, boxes, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    torch.save({"weight": MaliciousPickle()}, "pickle.pth")
    torch.save({"weight": torch.ones(1)}, "other.pth")
    with pytest.raises(sf.StraightflowError, match=message):
        evaluate(np.zeros(shape, np.uint8), boxes, **settings)
    assert not os.path.exists("executed")
