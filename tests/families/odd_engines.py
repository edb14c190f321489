"""Engines whose fault lies in no module."""

import sys
from dataclasses import replace
from pathlib import Path

import torch

# A worker gets only the package that holds its adapter.
sys.path.append(str(Path(__file__).parents[2]))
from benchmarks.verdict.engine import PlantedEngine


class Planted(PlantedEngine):
    """With no setting to try."""

    def __init__(self, setup):
        super().__init__(setup)
        self.info = replace(self.info, switches=(), fixed=(*self.info.fixed, *setup.options))


class BetweenLayers(Planted):
    def __init__(self, setup):
        super().__init__(setup)
        self.decoder.layers[1].register_forward_pre_hook(lambda _, given: (given[0].roll(1, -2),))


class OtherPositions(Planted):
    def __init__(self, setup):
        super().__init__(setup)

        def doubled(_, args, kwargs):
            return args, kwargs | {"position_ids": 2 * kwargs["position_ids"]}

        self.decoder.register_forward_pre_hook(doubled, with_kwargs=True)


class Permuted(Planted):
    """It holds the hidden state in another order, which is no fault, and has one in layer 1."""

    def __init__(self, setup):
        super().__init__(setup)
        head, width = self.model.get_output_embeddings(), self.decoder.config.hidden_size
        order = torch.randperm(width, generator=torch.Generator().manual_seed(0))
        for name, weight in {*self.decoder.named_parameters(), ("head", head.weight)}:
            writes = "o_proj" in name or "down_proj" in name
            weight.data = weight.data.index_select(0 if writes else -1, order)
        self.decoder.layers[1].mlp.down_proj.weight.data *= 0.5


class AllLayersWrong(Planted):
    """Each layer's attention and MLP are so wrong that mending one layer does not help."""

    def __init__(self, setup):
        super().__init__(setup)
        for layer in self.decoder.layers:
            for projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
                projection.weight.data *= -4


class OtherMask(Planted):
    def __init__(self, setup):
        super().__init__(replace(setup, options={"attn_implementation": "eager"}))

        def hidden(_, args, kwargs):
            mask = kwargs["attention_mask"].clone()
            mask[..., 1:4] = torch.finfo(mask.dtype).min
            return args, kwargs | {"attention_mask": mask}

        for layer in self.decoder.layers:
            layer.register_forward_pre_hook(hidden, with_kwargs=True)


class TowerElsewhere:
    """It hands over only its language model."""

    def __init__(self, setup):
        whole = Planted(setup)
        self.info, self.model, self.generate = whole.info, whole.decoder, whole.generate
