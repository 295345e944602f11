"""Pack the inputs of ``gpu.sh``'s quality runs, for a machine without network access.

python benchmarks/pack_inputs.py CIFAR10 parts/
"""

import io
import tarfile
from pathlib import Path

import numpy as np
import safetensors.torch
import tyro
from huggingface_hub import hf_hub_download

from straightflow.data import read_data

REPOSITORIES = {
    "convnext.safetensors": "timm/convnext_atto.d2_in1k",
    "resnet18.safetensors": "timm/resnet18.a1_in1k",
    "inception.safetensors": "timm/inception_v3.tv_in1k",
    "dinov2/model.safetensors": "facebook/dinov2-small",
}
CLASSIFIER_PREFIXES = ("fc.", "head.", "AuxLogits.")


def read_half_weights(repository_id: str) -> bytes:
    """Return a safetensors file without the classifier. Vectors keep the range of float32."""
    weights = safetensors.torch.load_file(hf_hub_download(repository_id, "model.safetensors"))
    kept = {
        key: tensor.half() if tensor.ndim > 1 else tensor
        for key, tensor in weights.items()
        if not key.startswith(CLASSIFIER_PREFIXES)
    }
    return safetensors.torch.save(kept, {"format": "pt"})


def main(data: Path, output_directory: Path, /, part_mebibytes: int = 48) -> None:
    """Write a .tar.gz of the images and the networks' weights, as inputs.00, inputs.01, …."""
    images, archive = io.BytesIO(), io.BytesIO()
    np.save(images, read_data(data).values)
    files = {name: read_half_weights(source) for name, source in REPOSITORIES.items()}
    files["images.npy"] = images.getvalue()
    config = hf_hub_download(REPOSITORIES["dinov2/model.safetensors"], "config.json")
    files["dinov2/config.json"] = Path(config).read_bytes()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    output_directory.mkdir(parents=True)
    part_bytes = part_mebibytes * 2**20
    content = archive.getbuffer()
    for index, start in enumerate(range(0, len(content), part_bytes)):
        (output_directory / f"inputs.{index:02}").write_bytes(content[start : start + part_bytes])


if __name__ == "__main__":
    tyro.cli(main)
