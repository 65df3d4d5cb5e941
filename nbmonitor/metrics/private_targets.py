"""Tells targets that are the user's data, such as a text or an autoencoder's input, from labels."""

import math
from collections.abc import Iterable

import torch
from torch import nn
from torch.jit import ScriptModule
from torch.nn.parameter import is_lazy

from nbmonitor.metrics.details import Details
from nbmonitor.metrics.layout import Layout
from nbmonitor.torch_utils.encodings import Encodings

# An example with more targets, or a vocabulary with more tokens, can hold data.
MOST_LABELS = 16
_SPECIAL_TOKENS = 4
# For speed, a last layer may be padded to a multiple of these, with classes that never occur.
_PADDINGS = 8, 16, 32, 64, 128
# One batch may lack a vocabulary's first and last tokens.
_LEAST_RANGE = 0.75
# Word vectors look like any other features. Few sets of labels are larger than ImageNet's.
_MOST_FEATURE_CLASSES = 1000
_RECURRENT = nn.RNNBase, nn.RNNCellBase


class InputSizes:
    """What the model's layers take in. `encodings` are filled by the model's first calls."""

    def __init__(self, modules: Iterable[nn.Module], encodings: Encodings) -> None:
        modules, self._encodings = [*modules], encodings
        self._widths = {each.in_features for each in modules if isinstance(each, nn.Linear)}
        sizes = (getattr(each, "num_embeddings", None) for each in modules)
        self._vocabularies = {each for each in sizes if isinstance(each, int)}
        self._recurrent = {each.input_size for each in modules if isinstance(each, _RECURRENT)}
        self._takes_images = any(map(_convolves_images, modules))
        self._has_model = bool(modules)
        if self._takes_images:
            modules = []
        layers = [each for each in modules if isinstance(each, nn.Linear | nn.Conv1d)][:1]
        first = {it.in_features if isinstance(it, nn.Linear) else it.in_channels for it in layers}
        self._one_hot, self._tables = self._recurrent or first, _table_lengths(modules)

    def are_private(self, layout: Layout, details: Details) -> bool:
        """Whether the hardest examples' targets and predictions must stay out of the file.

        Even a token of each would add up to running text, over passes or overlapping windows.
        """
        if layout.task == "regression":
            targets = details.elements
            return targets > MOST_LABELS or (targets > 1 and targets in self._widths)
        classes = layout.width
        if layout.task != "multiclass" or classes <= MOST_LABELS:
            return False
        highest = details.hardest.rows["target"].max(initial=0) if details.hardest else classes
        has_tokens = self._has_vocabulary(classes, highest) or self._reads_encoded(classes)
        return details.is_flattened or has_tokens

    def _has_vocabulary(self, classes: int, highest_target: float) -> bool:
        """Whether a table has a row for each class."""
        dtypes = self._encodings.dtypes
        takes_floats = bool(dtypes) and all(each.is_floating_point for each in dtypes)
        # Where no input can be ids, a table is a last layer or a set of class centres.
        lengths = self._vocabularies | (set() if takes_floats else self._tables)
        # A few special tokens may be only read, or only predicted.
        if any(abs(length - classes) <= 1 + classes // 100 for length in lengths):
            return True
        if 0 < max(lengths, default=0) - classes <= _SPECIAL_TOKENS:
            return True
        unpadded = (each for each in lengths if each > highest_target)
        return any(math.ceil(each / to) * to == classes for each in unpadded for to in _PADDINGS)

    def _reads_encoded(self, classes: int) -> bool:
        """Whether the classes may go in without a table: as ids, one-hot, scaled, or as vectors."""
        encodings, dtypes = self._encodings, self._encodings.dtypes
        if any(encodings.has_one_hot(classes + more) for more in (-1, 0, 1)):
            return True
        if self._vocabularies:
            return False
        takes_ids = bool(dtypes) and dtypes <= {torch.int64, torch.int32}
        takes_ids |= any(_LEAST_RANGE * classes <= it <= classes + 1 for it in encodings.id_counts)
        # TorchScript and compiled code can hide the inputs, and then nothing rules tokens out.
        is_unseen = self._has_model and not encodings.saw_tensors
        if (takes_ids or is_unseen or classes > _MOST_FEATURE_CLASSES) and not self._takes_images:
            return True
        return classes in self._one_hot or 1 in self._recurrent


def _convolves_images(module: nn.Module) -> bool:
    if isinstance(module, ScriptModule):  # Its class is gone, but its kernel shows.
        return any(each.ndim > 3 for each in module.parameters(recurse=False))
    return isinstance(module, nn.Conv2d | nn.Conv3d)


def _table_lengths(modules: Iterable[nn.Module]) -> set[int]:
    """Of the parameters that the user's own classes hold, and may index as an embedding would."""
    own = (each for each in modules if not type(each).__module__.startswith("torch."))
    held = (each for module in own for each in module.parameters(recurse=False))
    return {len(each) for each in held if not is_lazy(each) and each.ndim > 1}
