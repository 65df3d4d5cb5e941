"""Everything that can differ between two runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """The defaults are sound practice."""

    task: str
    body: str
    optimizer: str
    rate: float
    seed: int = 0
    steps: int = 300
    batch: int = 32
    # The network: a body, `depth` hidden layers and an output layer.
    width: int = 48
    depth: int = 1
    activation: str = "relu"
    batch_norm: bool = False
    dropout: float = 0.0
    gain: float = 1.0
    hidden_bias: float | None = None
    zero_output: bool = False
    softmax_output: bool = False
    sparse: bool = False
    frozen_body: bool = False
    detached_body: bool = False
    bfloat16: bool = False
    # The loop.
    earlier_steps: int = 0
    schedule: str = "constant"
    loss: str = "plain"
    loss_as_number: bool = False
    accumulate: int = 1
    clip: float | None = None
    scaler: bool = False
    optimizer_has_body: bool = True
    calls_step: bool = True
    zero_grad: str = "to_none"
    train_mode: str = "always"
    eval_mode: bool = True
    # The data.
    examples: int | None = None
    wrong_labels: float = 0.0
    misaligned_labels: bool = False
    target_scale: float = 1.0
    accident: str | None = None
    accident_step: int = 0
    loader_seconds: float = 0.0
