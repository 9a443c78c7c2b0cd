"""Which parameters train."""

from torch import Tensor, nn


def unfreeze_bitfit(model: nn.Module) -> None:
    """Every bias and every LayerNorm parameter (Eq. 5)."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if name.endswith("bias") or isinstance(module, nn.LayerNorm):
                parameter.requires_grad_(True)


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def count_parameters(model: nn.Module) -> dict[str, int]:
    return {
        "trainable_parameters": sum(parameter.numel() for parameter in trainable(model).values()),
        "total_parameters": sum(parameter.numel() for parameter in model.parameters()),
    }
