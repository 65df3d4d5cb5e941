"""Tells targets that are the user's data, such as a text or an autoencoder's input, from labels."""

from collections.abc import Iterable

from torch import nn
from torch.nn.parameter import is_lazy

from nbmonitor.metrics.details import Details
from nbmonitor.metrics.layout import Layout
from nbmonitor.torch_utils.examples import ExampleCounter

# An example with more targets, or a vocabulary with more tokens, can hold data.
MOST_LABELS = 16
_RECURRENT = nn.RNNBase, nn.RNNCellBase


class InputSizes:
    """What the model's layers take in. `examples` may come to see its input, too."""

    def __init__(self, modules: Iterable[nn.Module], examples: ExampleCounter) -> None:
        modules, self._examples = [*modules], examples
        self._widths = {each.in_features for each in modules if isinstance(each, nn.Linear)}
        sizes = (getattr(each, "num_embeddings", None) for each in modules)
        self._vocabularies = {each for each in sizes if isinstance(each, int)}
        self._recurrent = {each.input_size for each in modules if isinstance(each, _RECURRENT)}
        if any(isinstance(each, nn.Conv2d | nn.Conv3d) for each in modules):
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
        return details.is_flattened or self._reads_tokens(classes)

    def _reads_tokens(self, classes: int) -> bool:
        """Whether the classes also go in: as ids, one-hot, or scaled to single numbers."""
        takes_ids = self._examples.takes_ids
        # Where the input is not ids, a table is a last layer or a set of class centres.
        lengths = self._vocabularies | (set() if takes_ids is False else self._tables)
        # A few special tokens may be only read, or one only predicted.
        margin = classes // 100
        if any(-1 - margin <= length - classes <= 4 + margin for length in lengths):
            return True
        are_encoded = bool(takes_ids) or classes in self._one_hot or 1 in self._recurrent
        return are_encoded and not self._vocabularies


def _table_lengths(modules: Iterable[nn.Module]) -> set[int]:
    """Of the parameters that the user's own classes hold, and may index as an embedding would."""
    own = (each for each in modules if not type(each).__module__.startswith("torch."))
    held = (each for module in own for each in module.parameters(recurse=False))
    return {len(each) for each in held if not is_lazy(each) and each.ndim > 1}
