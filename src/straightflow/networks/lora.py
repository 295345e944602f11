"""Low-rank adapters (Hu et al., 2022) on a diffusers denoiser, through peft."""

from collections.abc import Sequence

from torch import Tensor, nn

from straightflow.errors import require_package
from straightflow.networks.frozen import copy_sharing_weights, freeze_buffers, freeze_parameters

LoraFactors = dict[str, tuple[Tensor, Tensor]]
"""B (out, rank, ...) and A (rank, in, ...), by the name of the adapted layer."""


def inject_lora(net: nn.Module, rank: int, layer_suffixes: Sequence[str]) -> nn.Module:
    """Return a network that shares the weights W of ``net``, and trains only B and A of W + B·A."""
    require_package("peft", "A LoRA")
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=list(layer_suffixes))
    net = inject_adapter_in_model(config, copy_sharing_weights(net))
    freeze_parameters(net, lambda name: ".lora_" in name)
    for weight in net.parameters():  # peft gives an adapter the dtype of its layer.
        weight.data = weight.data.float()
    return freeze_buffers(net)


def count_lora_weights(net: nn.Module, rank: int, layer_suffixes: Sequence[str]) -> int:
    """Return the number of weights that ``inject_lora`` would add."""
    suffixes = tuple(f".{suffix}.weight" for suffix in layer_suffixes)
    weights = (value for name, value in net.named_parameters() if f".{name}".endswith(suffixes))
    return rank * sum(len(weight) + weight[0].numel() for weight in weights)


def get_lora_factors(net: nn.Module) -> LoraFactors:
    """Return the factors on the CPU."""
    state = {name: weight.detach().cpu() for name, weight in net.named_parameters()}
    suffix = ".lora_A.default.weight"
    names = (key.removesuffix(suffix) for key in state if key.endswith(suffix))
    return {
        name: (state[f"{name}.lora_B.default.weight"], state[f"{name}{suffix}"]) for name in names
    }
