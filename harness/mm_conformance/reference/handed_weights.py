"""Reads the dequantised weights that a target has handed over, and compares them with the model's.

Rounding makes each weight too large or too small by chance, so on the whole it leaves their size as
it was. A wrong scale changes that size. So a regression of the target's weights on the model's
shows a scale that is a few percent off, even where the rounding itself is 10%.
"""

import functools
import itertools
import math
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mm_conformance.protocol.deviations import Deviation, WeightCheck, first_and_worst
from mm_conformance.protocol.engine import SetupError
from mm_conformance.protocol.precision import Precision
from mm_conformance.reference.formats.experts import has_inputs_first, stacked
from mm_conformance.reference.formats.names import as_in_transformers
from mm_conformance.reference.rounding import Rounding, of_declared_weights
from mm_conformance.reference.weights import Recipe, Weight

_BAND = 32
"""The number of rows, or of columns, whose scale is judged together."""
_BLOCK_NUMBERS = 1 << 22
# A scale may be off by this much, and by this many times the square of the rounding's error. A
# quantiser that minimises its error shrinks the weights by once that square.
_LEAST_LIMIT, _SHRINKAGE = 0.025, 1.5
_STANDARD_ERRORS = 6
# A weight's error may be this many times that of rounding to nearest, and always this large. GPTQ
# and its kind make the weights' error larger, so that the outputs' is smaller.
_ERROR_TIMES, _LEAST_ERROR = 3.0, 0.25
# A band that is this much smaller than most may round to nothing, under a scale that it shares.
_TINY_BAND = 8
# One row alone may be off by half.
_LONE_ROW = 0.5
_EQUALISED, _NEARER = (("up_proj", "down_proj"), ("v_proj", "o_proj")), 0.95
_AN_EIGHTH = 0.12


def handed_weights(model: Any, file: str) -> dict[str, Weight]:
    """Return the arrays of an .npz file, unread, by the name of the weight that each replaces.

    Raise a `SetupError` if an array fits none of the model's weights.
    """
    # An array can only be read whole, and its blocks or rows are wanted one after another.
    array, tensors = functools.lru_cache(1)(np.load(file, allow_pickle=False).__getitem__), {}

    def rows(name: str, wanted: slice) -> Any:
        return torch.tensor(array(name)[wanted], dtype=torch.float32)

    shapes = dict(_shapes(file))
    for name, shape in shapes.items():
        recipe = Recipe(name, (file, name), functools.partial(rows, name))
        # transformers' own stacks of experts are parameters, and no layers with a weight.
        is_stack = len(shape) == 3 and f"{name.rpartition('.')[0]}.gate_up_proj" in shapes
        full = name if is_stack else f"{name.removesuffix('.weight')}.weight"
        tensors[full] = Weight(shape, torch.float32, recipe)
    found = as_in_transformers(stacked(tensors, model), model)
    own = dict(model.named_parameters(remove_duplicate=False))
    for name, weight in found.items():
        if name not in own or weight.shape != own[name].shape:
            raise SetupError(
                f"the target's weights() yields {weight.recipe.name} of shape "
                f"{tuple(weight.shape)}, which the reference does not have. Yield each weight "
                "under transformers' name, and in its shape."
            )
    return {name: weight.to(own[name].device) for name, weight in found.items()}


def check_weights(model: Any, file: str, precision: Precision) -> WeightCheck:
    """Compare each weight in the .npz file with the model's, allowing for the declared rounding."""
    handed, deviations = handed_weights(model, file), list[Deviation]()
    handed |= _without_equalisation(handed, model)
    language_model = {*model.get_decoder().modules(), model.get_output_embeddings()}
    for name, original in model.named_parameters(remove_duplicate=False):
        if name in handed:
            owner = model.get_submodule(name.rpartition(".")[0])
            for theirs, ours in _matrices(handed[name], original.detach(), has_inputs_first(owner)):
                rounding = of_declared_weights(precision, ours.shape[1])
                assert rounding is not None
                found = _deviations(name.removesuffix(".weight"), theirs, ours, rounding)
                is_encoder = owner not in language_model
                deviations += (replace(e, stage="encoder") if is_encoder else e for e in found)
    ends = {"embedding": model.get_input_embeddings(), "lm-head": model.get_output_embeddings()}
    modules = {model.get_submodule(name.rpartition(".")[0]) for name in handed}
    words: Any = tuple(word for word, module in ends.items() if module in modules)
    limits = [each.limit for each in deviations if each.kind == "scale"]
    is_sharp = not limits or float(np.median(limits)) < _AN_EIGHTH
    return WeightCheck(first_and_worst(deviations), words, is_sharp)


def _without_equalisation(handed: dict[str, Weight], model: Any) -> dict[str, Weight]:
    """Return the weights in which the target has moved a factor for each channel, with it undone.

    AWQ and its kind divide the rows of one weight by what they multiply the next weight's columns
    with, which changes no result. A pair is undone only if the second gets nearer the model's.
    """
    undone = {}
    for (first, second), name in itertools.product(_EQUALISED, handed):
        following = name.removesuffix(f"{first}.weight") + f"{second}.weight"
        if following not in handed or handed[name].dim() != 2:
            continue
        (rows, own_rows), (columns, own_columns) = (
            next(_matrices(handed[each], model.get_parameter(each).detach(), False))
            for each in (name, following)
        )
        factors = ((rows * own_rows).sum(1) / own_rows.square().sum(1)).nan_to_num(1, 1, 1)
        factors = factors.where(factors > 0, 1)
        # Several heads of queries share each head of values.
        size = getattr(model.get_submodule(name.rsplit(".", 2)[0]), "head_dim", len(factors))
        if columns.shape[1] % len(factors) or len(factors) % size:
            continue
        spread = (
            factors.view(-1, 1, size).expand(-1, columns.shape[1] // len(factors), -1).flatten()
        )
        if (columns * spread - own_columns).norm() < _NEARER * (columns - own_columns).norm():
            undone[name] = _times(handed[name], 1 / factors[:, None])
            undone[following] = _times(handed[following], spread)
    return undone


def _times(weight: Weight, factors: Any) -> Weight:
    recipe = replace(
        weight.recipe, rows=lambda rows: (weight.read().cpu() * factors)[rows], reads_by_row=False
    )
    return Weight(weight.shape, weight.dtype, recipe)


def _shapes(file: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the name and the shape of each array of an .npz file, from its header alone."""
    npy: Any = np.lib.format
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                npy.read_magic(member)
                yield name.removesuffix(".npy"), npy.read_array_header_1_0(member)[0]


def _matrices(theirs: Weight, ours: Any, is_transposed: bool) -> Iterator[tuple[Any, Any]]:
    """Yield the target's and the model's weight as (outputs, inputs), an expert at a time."""
    pairs = (
        zip(theirs.read().cpu(), ours, strict=True)
        if ours.dim() == 3
        else [(theirs.read().cpu(), ours)]
    )
    for pair in pairs:
        own = (pair[1].read() if isinstance(pair[1], Weight) else pair[1]).cpu()
        if own.dim() == 2:
            yield (pair[0].T, own.T) if is_transposed else (pair[0], own)


def _deviations(module: str, theirs: Any, ours: Any, rounding: Rounding) -> list[Deviation]:
    """Return the error of a whole weight, and the scale of its worst band of rows or of columns."""
    by_block, by_column = [], torch.zeros(5, ours.shape[1], dtype=torch.float64)
    step = max(1, _BLOCK_NUMBERS // ours.shape[1])
    for target, model in zip(theirs.split(step), ours.split(step), strict=True):
        errors = target - model, rounding(model) - model
        terms = torch.stack([model * model, *(e * model for e in errors), *(e * e for e in errors)])
        by_block.append(terms.sum(2).double())
        by_column += terms.sum(1)
    size, _, _, error, usual = by_column.sum(1).clamp_min(1e-60).sqrt().tolist()
    limit = max(_ERROR_TIMES * usual / size, _LEAST_ERROR)
    whole = Deviation(
        module, "weight", "error", min(error / size, 1e6) if math.isfinite(error) else 1e6, limit
    )
    by_row = torch.cat(by_block, 1)
    bands = [*_bands(module, by_row, ours.shape[1]), *_bands(module, by_column, ours.shape[0])]
    return [*_lost_rows(module, by_row), *sorted(bands, key=lambda each: -each.share)[:1], whole]


def _lost_rows(module: str, sums: Any) -> Iterator[Deviation]:
    """Yield the scale of the worst single row, if it is far off. `sums` is as for `_bands`."""
    sums = sums[:, sums[0] * _TINY_BAND**2 > sums[0].median()]
    scales, limits = (sums[1] / sums[0]).nan_to_num(0, 0, 0), _LONE_ROW + (sums[2] / sums[0]).abs()
    if (scales.abs() > limits).any():
        worst = (scales.abs() / limits).argmax()
        yield Deviation(module, "weight", "scale", float(scales[worst]), float(limits[worst]))


def _bands(module: str, sums: Any, length: int) -> Iterator[Deviation]:
    """Yield the scale of each band of rows or of columns, which is the median of its lines' scales.

    `sums` has five sums for each such line of `length` numbers: of the model's weights squared, of
    the target's and the twin's errors times those weights, and of the two errors squared.
    """
    usual_size = sums[0].median()
    for band in sums.split(_BAND, 1):
        band = band[:, band[0] * _TINY_BAND**2 > usual_size]
        if band.numel() and band.isfinite().all():
            scale, twins, _, squared = (band[1:] / band[0]).median(1).values.tolist()
            chance = _STANDARD_ERRORS * math.sqrt(squared / band.shape[1] / length)
            limit = _LEAST_LIMIT + _SHRINKAGE * squared + abs(twins) + chance
            yield Deviation(module, "weight", "scale", scale, limit)
