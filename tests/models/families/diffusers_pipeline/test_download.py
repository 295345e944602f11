"""Pipelines from a mock hub, through the real clients. No request leaves the process."""

import hashlib
import json
import re
import shutil

import huggingface_hub
import pytest
import torch
from diffusers import AutoencoderKL, DDPMScheduler, DiffusionPipeline
from huggingface_hub import constants
from huggingface_hub.utils import _http
from safetensors.torch import save_file

import straightflow as sf

REPOSITORY_ID = "owner/model-v1.5"
COMMIT = "1" * 40
httpx = getattr(_http, "httpx2", None) or _http.httpx


class MockHub:
    """Serves the files of ``directory`` as ``repository_id``, and records those downloaded."""

    def __init__(self, directory):
        self.directory = directory
        self.repository_id = REPOSITORY_ID
        self.is_gated = False
        self.downloaded_names = set()

    def handle_request(self, request):
        paths = (path for path in self.directory.rglob("*") if path.is_file())
        files = {path.relative_to(self.directory).as_posix(): path.read_bytes() for path in paths}
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        url_path = request.url.path
        if self.repository_id not in url_path:
            return httpx.Response(401, headers={"X-Error-Code": "RepoNotFound"})
        if "/tree/" in url_path:
            entries = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]}
                for name in files
            ]
            return httpx.Response(200, json=entries)
        if url_path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            return httpx.Response(
                200, json={"id": self.repository_id, "sha": COMMIT, "siblings": siblings}
            )
        if self.is_gated:
            return httpx.Response(401, headers={"X-Error-Code": "GatedRepo"})
        name = url_path.partition("/resolve/")[2].partition("/")[2]
        if name not in files:
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        if request.method == "GET":
            self.downloaded_names.add(name)
        return httpx.Response(
            200, headers={"X-Repo-Commit": COMMIT, "ETag": digests[name]}, content=files[name]
        )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = MockHub(tmp_path / "hosted")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    transport = httpx.MockTransport(hub.handle_request)
    hooks = {"request": [_http.hf_request_event_hook]}
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=transport, event_hooks=hooks))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def assert_same_weights(source, directory):
    torch.testing.assert_close(
        sf.load(source).state_dict(), sf.load(directory).state_dict(), rtol=0, atol=0
    )


def test_hub_teacher_downloads_only_the_weights_that_are_read(hub, text_teacher):
    shutil.copytree(text_teacher(), hub.directory)
    index = json.loads((hub.directory / "model_index.json").read_text())
    index["safety_checker"] = ["stable_diffusion", "StableDiffusionSafetyChecker"]
    (hub.directory / "model_index.json").write_text(json.dumps(index))
    unused_names = {
        "all.ckpt",
        "unet/diffusion_pytorch_model.bin",
        "unet/diffusion_pytorch_model.fp16.safetensors",
        "safety_checker/model.safetensors",
    }
    for name in unused_names:
        (hub.directory / name).parent.mkdir(exist_ok=True)
        (hub.directory / name).write_text(name)
    model = sf.distill(REPOSITORY_ID, cond=["a coat"], steps=2, batch_size=2, progress=False)
    assert model.spec.base.source == REPOSITORY_ID
    assert not hub.downloaded_names & unused_names


def test_unsupported_pipeline_is_refused_before_its_weights_download(hub, text_teacher):
    index = shutil.copytree(text_teacher(), hub.directory) / "model_index.json"
    index.write_text(index.read_text().replace("DiffusionPipeline", "DiffusionUpscalePipeline"))
    with pytest.raises(sf.StraightflowError, match="UpscalePipeline, which is not supported"):
        sf.load(REPOSITORY_ID)
    assert hub.downloaded_names == {"model_index.json"}


@pytest.mark.parametrize(
    "options",
    [
        {"max_shard_size": "20KB"},
        {"variant": "fp16"},
        {"variant": "fp16", "max_shard_size": "20KB"},
        {"safe_serialization": False},
    ],
)
def test_shards_and_variants_are_downloaded(hub, text_teacher, options):
    DiffusionPipeline.from_pretrained(text_teacher()).save_pretrained(hub.directory, **options)
    assert_same_weights(REPOSITORY_ID, text_teacher())


def test_pipeline_without_subdirectories_is_downloaded(hub, make_pixel_teacher, tmp_path):
    directory = make_pixel_teacher(tmp_path / "teacher", DDPMScheduler())
    hub.directory.mkdir()
    for path in directory.rglob("*.*"):
        shutil.copy(path, hub.directory)
    assert_same_weights(REPOSITORY_ID, directory)


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_cache_that_diffusers_filled_is_read_offline(hub, text_teacher, monkeypatch, variant):
    pipe = DiffusionPipeline.from_pretrained(text_teacher())
    pipe.save_pretrained(hub.directory)
    pipe.save_pretrained(hub.directory, variant="fp16")
    (hub.directory / "unused.json").write_text("{}")
    DiffusionPipeline.download(REPOSITORY_ID, variant=variant)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_weights(REPOSITORY_ID, text_teacher())


def test_sharded_variant_of_a_vae_is_downloaded(hub, boxes):
    vae = AutoencoderKL(block_out_channels=[8], norm_num_groups=2)
    vae.save_pretrained(hub.directory, variant="fp16", max_shard_size="10KB")
    model = sf.train(
        boxes[:40], vae=REPOSITORY_ID, recipe="flow-matching", steps=1, device="cpu", progress=False
    )
    torch.testing.assert_close(model.codec.vae.state_dict(), vae.state_dict())


def test_transformer_pipeline_is_downloaded(hub, family_teacher):
    shutil.copytree(family_teacher("flux"), hub.directory)
    assert_same_weights(REPOSITORY_ID, family_teacher("flux"))


def test_bare_unet_is_read_with_the_scheduler_that_it_has(hub, make_pixel_teacher, tmp_path):
    scheduler = DDPMScheduler(beta_end=0.01)
    directory = make_pixel_teacher(tmp_path / "teacher", scheduler)
    assert_same_weights(directory / "unet", directory)
    shutil.copytree(directory / "unet", hub.directory)
    default_ratios = sf.load(hub.directory).spec.network.noise_to_signal_ratios
    assert default_ratios[-1] == pytest.approx(157.4, abs=0.1)
    scheduler.save_pretrained(hub.directory)
    assert_same_weights(REPOSITORY_ID, directory)


def rename_to_original(name):
    """Return the name in Stable Diffusion's own files of a weight of the small U-Net."""
    renames = [
        (r"^time_embedding.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
        (r"^conv_in", "input_blocks.0.0"),
        (r"^conv_norm_out", "out.0"),
        (r"^conv_out", "out.2"),
        (r"^down_blocks.0.downsamplers.0.conv", "input_blocks.2.0.op"),
        (r"^up_blocks.0.upsamplers.0", "output_blocks.1.2"),
        (r"^mid_block.attentions.0", "middle_block.1"),
        (r"^mid_block.resnets.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
        (
            r"^(down|up)_blocks.(\d).(resnets|attentions).(\d)",
            lambda m: (
                f"{'input' if m[1] == 'down' else 'output'}_blocks."
                f"{2 * int(m[2]) + int(m[4]) + (m[1] == 'down')}.{int(m[3] == 'attentions')}"
            ),
        ),
    ]
    if ".resnets." in name:
        renames += [("norm1", "in_layers.0"), ("conv1", "in_layers.2"), ("norm2", "out_layers.0")]
        renames += [("conv2", "out_layers.3"), ("time_emb_proj", "emb_layers.1")]
        renames += [("conv_shortcut", "skip_connection")]
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return f"model.diffusion_model.{name}"


def test_single_file_takes_only_what_it_lacks_from_the_hub(hub, text_teacher, tmp_path):
    hub.repository_id = "stable-diffusion-v1-5/stable-diffusion-v1-5"
    pipe = DiffusionPipeline.from_pretrained(text_teacher())
    weights = {rename_to_original(name): value for name, value in pipe.unet.state_dict().items()}
    for name, value in pipe.text_encoder.state_dict().items():
        weights[f"cond_stage_model.transformer.text_model.{name.removeprefix('text_model.')}"] = (
            value
        )
    shutil.copytree(text_teacher(), hub.directory)
    save_file(weights, tmp_path / "model.safetensors")
    options = {"cond": ["a coat"], "seed": 0}
    expected = sf.load(text_teacher()).sample(**options)
    assert torch.equal(sf.load(tmp_path / "model.safetensors").sample(**options), expected)
    downloaded = {name for name in hub.downloaded_names if name.endswith(".safetensors")}
    assert downloaded == {"vae/diffusion_pytorch_model.safetensors"}

    torch.save({"state_dict": weights | {"v_pred": torch.empty(0)}}, tmp_path / "v.ckpt")
    assert sf.load(tmp_path / "v.ckpt").spec.network.prediction == "v_prediction"
    del weights["model.diffusion_model.middle_block.1.proj_in.weight"]
    save_file(weights, tmp_path / "partial.safetensors")
    with pytest.raises(sf.StraightflowError, match="weights of its unet are missing"):
        sf.load(tmp_path / "partial.safetensors")


def test_gated_repository_gives_a_hint_to_log_in(hub, text_teacher):
    shutil.copytree(text_teacher(), hub.directory)
    hub.is_gated = True
    with pytest.raises(sf.StraightflowError, match=r"is a gated repository.*hf auth login"):
        sf.load(REPOSITORY_ID)


@pytest.mark.parametrize(
    ("repository_id", "message"),
    [(REPOSITORY_ID, r"has no file model_index\.json"), ("owner/other", "cannot be downloaded")],
)
def test_missing_pipeline_is_named(hub, repository_id, message):
    with pytest.raises(sf.StraightflowError, match=message):
        sf.load(repository_id)
