"""Engines with a mistake in the language model, which hand over no torch module."""

import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from transformers.models.llama import modeling_llama

# A worker gets only the package that holds its adapter.
sys.path.append(str(Path(__file__).parents[2]))
from benchmarks.verdict.engine import PlantedEngine


class BlackBox:
    def __init__(self, setup):
        options = dict(setup.options)
        self.way = options.pop("way", "right")
        self.whole = PlantedEngine(replace(setup, options=options))
        self.info = replace(self.whole.info, switches=(), fixed=tuple(setup.options))

    def generate(self, queries):
        return self.whole.generate(queries)


class RotatingNeighbours(BlackBox):
    """Makes the commonest half-way mistake: GPT-J's rotation with GPT-NeoX's frequencies."""

    def generate(self, queries):
        def rotate(x):
            return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)

        with patch.object(modeling_llama, "rotate_half", rotate):
            return super().generate(queries)


class WithHiddenStates(BlackBox):
    """Gives its hidden states in one of several ways. Only `right` follows the protocol."""

    @torch.no_grad()
    def hidden_states(self, query, tokens):
        prompt, last = self.whole.prompter.encode([query])["input_ids"], []
        ids = torch.cat([prompt, prompt.new_tensor([tokens])], 1)
        with self.whole.decoder.norm.register_forward_pre_hook(lambda _, given: last.extend(given)):
            states = self.whole.model(input_ids=ids, output_hidden_states=True).hidden_states
        for state in states if self.way == "normed" else (*states[:-1], *last):
            yield (state if self.way == "batched" else state[0]).float().numpy()
