"""Which layers whose mode matters are in the wrong one."""

from collections.abc import Collection

from torch import nn

from nbmonitor.capture.names import Network


def depends_on_mode(module: nn.Module) -> bool:
    """Whether `train()` and `eval()` change what this layer computes."""
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    if isinstance(module, nn.modules.batchnorm._NormBase):
        return module.track_running_stats
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0 and module.num_layers > 1
    return isinstance(module, nn.MultiheadAttention) and module.dropout > 0


def learning_in_eval_mode(network: Network, held: Collection[int] | None) -> list[str]:
    """Such layers in models that are in eval mode as a whole, unless their part is frozen.

    `held` has the ids of the optimizers' parameters, or is None if there is no optimizer. A layer
    in eval mode inside a model in train mode was put there on purpose.
    """
    names: list[str] = []
    modules = [(name, module) for name, module, root in network.modules() if not root.training]
    parents = {id(child): module for _, module in modules for child in module.children()}
    learns: dict[int, bool] = {}
    for name, module in modules:
        if module.training or not depends_on_mode(module):
            continue
        part = module
        while next(part.parameters(), None) is None and id(part) in parents:
            part = parents[id(part)]
        if id(part) not in learns:
            learns[id(part)] = any(
                parameter.requires_grad and (held is None or id(parameter) in held)
                for parameter in part.parameters()
            )
        if learns[id(part)]:
            names.append(name)
    return names


def evaluating_in_train_mode(network: Network) -> list[str]:
    """Such layers in train mode, if no model was put in eval mode: a pass may use only one."""
    if not all(root.training for root in network.roots.values()):
        return []
    return [
        name for name, module, _ in network.modules() if module.training and depends_on_mode(module)
    ]
