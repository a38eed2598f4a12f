"""bf16 matrix products on weights packed once for oneDNN.

`F.linear` packs the weight again at every call with more than one row, which for the few rows of
a verify pass costs as much as the product. The price is a second copy of the weights.
"""

from typing import Any

import torch

_ROWS_HINT = 16


class _Packed:
    """Wraps a layer's unquantized method; SGLang also sends a head's product through `apply`."""

    def __init__(self, plain: Any, weight: torch.Tensor) -> None:
        self.plain = plain
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _ROWS_HINT)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, bias, "none", [], "")


def pack_weights(model: Any) -> None:
    """Pack the model's linear layers and head, now and whenever it loads new weights."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return
    head, load_weights = getattr(model, "lm_head", None), model.load_weights
    layers = {
        layer: layer.quant_method
        for layer in model.modules()
        if type(getattr(layer, "quant_method", None)).__name__
        in ("UnquantizedLinearMethod", *["UnquantizedEmbeddingMethod"] * (layer is head))
        and layer.weight.dtype == torch.bfloat16
        and layer.weight.dim() == 2
    }

    def pack() -> None:
        for layer, plain in layers.items():
            layer.quant_method = _Packed(plain, layer.weight)

    def load_and_pack(*args: Any, **kwargs: Any) -> Any:
        loaded = load_weights(*args, **kwargs)
        pack()
        return loaded

    pack()
    model.load_weights = load_and_pack
