"""An MLP, CNN, LSTM, Transformer or pretrained body, under a head of hidden layers."""

import torch
from torch import nn

from benchmarks.findings.tasks import PRETRAINED, VOCABULARY

ACTIVATIONS = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "leaky": nn.LeakyReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


class Network(nn.Module):
    def __init__(self, recipe, task):
        super().__init__()
        self.recipe = recipe
        self.body, features = _BODIES[recipe.body](recipe, task)
        layers = []
        for _ in range(recipe.depth):
            layers += _hidden(recipe, features)
            features = recipe.width
        self.hidden = nn.Sequential(*layers)
        self.output = nn.Linear(features, task.classes or 1)
        if recipe.zero_output:
            nn.init.zeros_(self.output.weight)
            nn.init.zeros_(self.output.bias)
        self.body.requires_grad_(not recipe.frozen_body)

    def forward(self, inputs, corruption=1.0):
        features = self.body(inputs) * corruption
        outputs = self.output(
            self.hidden(features.detach() if self.recipe.detached_body else features)
        )
        return outputs.softmax(-1) if self.recipe.softmax_output else outputs

    def train(self, mode=True):
        super().train(mode)
        if self.recipe.frozen_body:
            self.body.eval()
        return self


def _hidden(recipe, features):
    linear = nn.Linear(features, recipe.width)
    with torch.no_grad():
        linear.weight *= recipe.gain
        if recipe.hidden_bias is not None:
            linear.bias.fill_(recipe.hidden_bias)
    return [
        linear,
        *([nn.BatchNorm1d(recipe.width)] if recipe.batch_norm else []),
        ACTIVATIONS[recipe.activation](),
        *([nn.Dropout(recipe.dropout)] if recipe.dropout else []),
    ]


def _mlp(recipe, task):
    layers = nn.Linear(task.inputs.shape[1], recipe.width), ACTIVATIONS[recipe.activation]()
    return nn.Sequential(*layers), recipe.width


def _cnn(recipe, task):
    channels = recipe.width // 6
    body = nn.Sequential(
        nn.Conv2d(1, channels, 3, padding=1),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        nn.Conv2d(channels, 2 * channels, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
    )
    return body, 2 * channels * (task.inputs.shape[-1] // 2) ** 2


class _Recurrent(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16, sparse=recipe.sparse)
        self.lstm = nn.LSTM(16, recipe.width, batch_first=True)

    def forward(self, tokens):
        return self.lstm(self.embedding(tokens))[0][:, -1]


class _Attention(nn.Module):
    def __init__(self, recipe, length):
        super().__init__()
        width = recipe.width // 2
        self.embedding = nn.Embedding(VOCABULARY, width, sparse=recipe.sparse)
        self.position = nn.Parameter(torch.zeros(length, width))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 2, 2 * width, recipe.dropout, batch_first=True)
                for _ in range(2)
            )
        )

    def forward(self, tokens):
        return self.layers(self.embedding(tokens) + self.position).mean(1)


class _Pretrained(nn.Module):
    """Mean pooling, as is usual for this model: its own pooler runs, and gets no gradient."""

    def __init__(self):
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(PRETRAINED)

    def forward(self, tokens):
        return self.encoder(tokens, attention_mask=tokens != 0).last_hidden_state.mean(1)


_BODIES = {
    "mlp": _mlp,
    "cnn": _cnn,
    "lstm": lambda recipe, _: (_Recurrent(recipe), recipe.width),
    "transformer": lambda recipe, task: (
        _Attention(recipe, task.inputs.shape[1]),
        recipe.width // 2,
    ),
    "pretrained": lambda *_: (_Pretrained(), 384),
}
