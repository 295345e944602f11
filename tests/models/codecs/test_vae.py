"""Models in the latent space of a VAE."""

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, DDPMScheduler, LDMPipeline, UNet2DModel

import straightflow as sf
from straightflow import editing


def train_on_cpu(*data, **settings):
    return sf.train(*data, progress=False, device="cpu", **settings)


def test_latent_model_decodes_with_the_vae_and_needs_no_other_file(boxes, tmp_path):
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    vae = AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=2, **blocks).eval()
    vae.save_pretrained(tmp_path / "vae")
    images = boxes[:2].repeat(60, 0)
    options = {"vae": str(tmp_path), "precision": "fp32", "recipe": "flow-matching", "nfe": 8}
    train_on_cpu(images, steps=20, **options).save(tmp_path / "model.safetensors")
    (tmp_path / "vae").rename(tmp_path / "moved")

    model = sf.load(tmp_path / "model.safetensors", precision="fp32", device="cpu")
    x = torch.tensor(boxes[:2, None] / 127.5 - 1).float().expand(-1, 3, -1, -1)
    with torch.no_grad():
        expected = (vae(x).sample.mean(1).clamp(-1, 1) + 1) * 127.5
    redrawn = editing.redraw(model, editing.invert(model, boxes[:2, ..., None], inversion_nfe=60))
    assert (redrawn[..., 0] - expected).abs().mean() < 0.2 * (
        expected[0] - expected[1]
    ).abs().mean()
    with pytest.raises(sf.StraightflowError, match="multiples of 2"):
        train_on_cpu(images[:, :7], **options | {"vae": str(tmp_path / "moved")})


def test_latent_teacher_uses_the_shift_and_scale_of_its_vae(tmp_path):
    vae = AutoencoderKL(
        block_out_channels=[8], norm_num_groups=2, shift_factor=0.7, scaling_factor=3
    )
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(4, 4, 4, block_out_channels=[8], norm_num_groups=4, **blocks)
    LDMPipeline(vae, unet, DDPMScheduler()).save_pretrained(tmp_path)
    model = sf.load(tmp_path, device="cpu", precision="fp32")
    images, latents = np.full((1, 4, 4, 3), 204, np.uint8), torch.randn(1, 4, 4, 4)
    with torch.no_grad():
        encoded = (vae.encode(torch.full((1, 3, 4, 4), 0.6)).latent_dist.mean - 0.7) * 3
        decoded = (vae.decode(latents / 3 + 0.7).sample.clamp(-1, 1) + 1) * 127.5
    torch.testing.assert_close(
        model.codec.encode(model.codec.preprocess(images)), encoded, atol=1e-4, rtol=0
    )
    assert (model.decode(latents) - decoded.permute(0, 2, 3, 1)).abs().max() <= 0.51
    student = sf.distill(tmp_path, recipe="reflow", steps=1, batch_size=2, progress=False)
    assert float(student.codec.mean[0]) == pytest.approx(0.7)
