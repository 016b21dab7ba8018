"""A backend that stands in for a quantiser."""

import torch

from mage_sdk.engine.backends.rows import RowBackend


class Quantised(RowBackend):
    """Leaves a model as a quantiser does: with a scheme, and with linear layers of another class."""

    def prepare(self, model):
        super().prepare(model)
        model.config.quantization_config = {"quant_method": "bitsandbytes"}
        packed = type("Packed", (torch.nn.Linear,), {})
        for layer in model.model.modules():
            if type(layer) is torch.nn.Linear:
                layer.__class__ = packed
