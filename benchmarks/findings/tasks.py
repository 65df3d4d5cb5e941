"""Small data sets: scikit-learn's bundled ones, and synthetic images, sequences and sentences."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from sklearn import datasets

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
VOCABULARY = 24


class Task(NamedTuple):
    """`classes` is 0 for regression, whose targets have unit variance."""

    inputs: torch.Tensor
    targets: torch.Tensor
    classes: int


@cache
def load(name):
    """The task of that name, shuffled."""
    random = np.random.default_rng(0)
    inputs, targets = _TASKS[name](random)
    order = random.permutation(len(inputs))
    inputs, targets = torch.as_tensor(inputs)[order], torch.as_tensor(targets)[order]
    if inputs.is_floating_point():
        inputs = inputs.float()
    if targets.is_floating_point():
        return Task(inputs, ((targets - targets.mean()) / targets.std()).float(), 0)
    return Task(inputs, targets.long(), int(targets.max()) + 1)


def _table(inputs, targets):
    return (inputs - inputs.mean(0)) / (inputs.std(0) + 1e-8), targets


def _digits(_):
    inputs, targets = datasets.load_digits(return_X_y=True)
    return inputs / 16, targets


def _digit_images(random):
    inputs, targets = _digits(random)
    return inputs.reshape(-1, 1, 8, 8), targets


def _gratings(random):
    """Noisy stripes, in one of six directions."""
    targets = random.integers(0, 6, 1500)
    angle, phase = targets[:, None, None] * np.pi / 6, random.uniform(0, 6.3, (1500, 1, 1))
    row, column = np.mgrid[:10, :10]
    images = np.sin(1.3 * (row * np.cos(angle) + column * np.sin(angle)) + phase)
    return (images + random.normal(0, 1, images.shape))[:, None], targets


def _discs(random):
    """The radius of a noisy disc."""
    radius, centre = random.uniform(1, 4, 1500), random.uniform(3, 6, (2, 1500, 1, 1))
    row, column = np.mgrid[:10, :10]
    images = np.hypot(row - centre[0], column - centre[1]) < radius[:, None, None]
    return (images + random.normal(0, 0.3, images.shape))[:, None], radius


def _commonest(random):
    """Which of four tokens was planted most often."""
    tokens, targets = random.integers(0, VOCABULARY, (2000, 10)), random.integers(0, 4, 2000)
    return np.where(random.random(tokens.shape) < 0.35, targets[:, None], tokens), targets


def _token_sum(random):
    tokens = random.integers(0, VOCABULARY, (2000, 8))
    return tokens, tokens.sum(1).astype(float)


def _largest(random):
    """Which band the largest token is in."""
    tokens = random.integers(0, random.integers(4, VOCABULARY + 1, (2000, 1)), (2000, 9))
    return tokens, tokens.max(1) // 5


def _even_count(random):
    tokens = random.integers(0, VOCABULARY, (2000, 12))
    return tokens, (tokens % 2 == 0).sum(1) + random.normal(0, 0.3, 2000)


def _sentences(random, frames, groups):
    from transformers import AutoTokenizer

    targets = random.integers(0, len(groups), 400)
    texts = [random.choice(frames).format(random.choice(groups[t].split())) for t in targets]
    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(texts, padding=True)["input_ids"]
    return np.array(tokens), targets


def _topics(random):
    frames = ["we talked about the {}", "a {} was in the news", "nobody saw the {} today"]
    groups = ["dog cat horse wolf rabbit", "car train bus truck boat", "soup bread cake rice pie"]
    return _sentences(random, frames, groups)


def _reviews(random):
    frames = ["the film was {}", "what a {} meal", "i found the hotel {}", "a truly {} book"]
    groups = ["great lovely superb fine charming splendid", "awful dull poor dreadful bad nasty"]
    return _sentences(random, frames, groups)


_TASKS = {
    "digits": _digits,
    "digit_images": _digit_images,
    "diabetes": lambda _: _table(*datasets.load_diabetes(return_X_y=True)),
    "wine": lambda _: _table(*datasets.load_wine(return_X_y=True)),
    "cancer": lambda _: _table(*datasets.load_breast_cancer(return_X_y=True)),
    "friedman": lambda _: _table(*datasets.make_friedman1(1500, noise=0.5, random_state=0)),
    "clusters": lambda _: _table(
        *datasets.make_classification(
            2000, 20, n_informative=10, n_classes=5, class_sep=2, random_state=0
        )
    ),
    "gratings": _gratings,
    "discs": _discs,
    "commonest": _commonest,
    "token_sum": _token_sum,
    "largest": _largest,
    "even_count": _even_count,
    "topics": _topics,
    "reviews": _reviews,
}
