"""Tells targets that are the user's data, such as a text or an autoencoder's input, from labels."""

from collections.abc import Iterable

from torch import Size, nn
from torch.nn.parameter import is_lazy

from nbmonitor.metrics.details import Details
from nbmonitor.metrics.layout import Layout

# An example with more targets, or a vocabulary with more tokens, can hold data.
MOST_LABELS = 16
_RECURRENT = nn.RNNBase, nn.RNNCellBase


class InputSizes:
    """What the model's layers take in."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        modules = [*modules]
        linear = [each for each in modules if isinstance(each, nn.Linear)]
        self._widths = {each.in_features for each in linear}
        sizes = (getattr(each, "num_embeddings", None) for each in modules)
        self._vocabularies = {each for each in sizes if isinstance(each, int)}
        self._recurrent = {each.input_size for each in modules if isinstance(each, _RECURRENT)}
        takes_images = any(isinstance(each, nn.Conv2d | nn.Conv3d) for each in modules)
        first = {each.in_features for each in linear[:1] if not takes_images}
        self._one_hot = self._recurrent or first
        self._tables = [] if takes_images else _bare_matrices(modules)
        self._outputs = [each.out_features for each in linear]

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
        """Whether the classes also go in: into an embedding or a bare table, one-hot, or scaled."""

        def alike(sizes: Iterable[int]) -> int:
            # A few special tokens may be only read, or only predicted.
            return sum(abs(size - classes) <= 1 + classes // 100 for size in sizes)

        # A classifier's own last layer has that size too, but only once.
        axes = [*self._outputs, *(size for shape in self._tables for size in shape)]
        has_table = alike(rows for rows, _ in self._tables) > 0 and alike(axes) > 1
        if self._vocabularies:
            return has_table or alike(self._vocabularies) > 0
        return has_table or classes in self._one_hot or 1 in self._recurrent


def _bare_matrices(modules: Iterable[nn.Module]) -> list[Size]:
    """The shapes of those that no linear, recurrent or embedding layer holds."""
    layers = nn.Linear, nn.Embedding, nn.EmbeddingBag, *_RECURRENT
    others = (each for each in modules if not isinstance(each, layers))
    own = (each for module in others for each in module.parameters(recurse=False))
    return [each.shape for each in own if not is_lazy(each) and each.ndim == 2]
