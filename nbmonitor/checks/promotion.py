"""Running code in float64, even where it asks for less."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}
_CASTS: dict[Callable[..., Any], torch.dtype] = {
    Tensor.half: torch.float64,
    Tensor.bfloat16: torch.float64,
    Tensor.float: torch.float64,
    Tensor.cfloat: torch.complex128,  # type: ignore[attr-defined]
}
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]
_NARROW_TYPE_NAMES = ("HalfTensor", "BFloat16Tensor", "FloatTensor")


def widened(dtype: torch.dtype) -> torch.dtype:
    """The double-precision counterpart of a floating-point type; any other type as it is."""
    return _WIDER.get(dtype, dtype)


@contextlib.contextmanager
def double_precision() -> Iterator[None]:
    """Make new tensors, casts, and tensors from outside (class weights, say) all float64."""
    default = torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float64)
        with _Promotion():
            yield
    finally:
        torch.set_default_dtype(default)


class _Promotion(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # One copy for each tensor, so that writes in place are seen later. The original is kept
        # so that its id is not reused.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.view:  # A dtype here reinterprets the bits.
            return func(self._promote(args[0]), *args[1:], **kwargs)
        args = self._promote(args)
        kwargs = {key: self._promote(value) for key, value in kwargs.items()}
        if func == _SET_REQUIRES_GRAD and args[1] and args[0].requires_grad:
            return None  # A checked input requires it already, but is no leaf.
        if func in _CASTS:
            return args[0].to(_CASTS[func])
        if func is Tensor.type and len(args) > 1 and _is_narrow_type(args[1]):
            return args[0].double()
        return func(*args, **kwargs)

    def _promote(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._copy(value) if value.dtype in _WIDER else value
        if type(value) in (list, tuple):
            return type(value)([self._promote(item) for item in value])
        return widened(value) if isinstance(value, torch.dtype) else value

    def _copy(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._copies:
            dtype = _WIDER[tensor.dtype]
            if tensor.is_leaf:
                copy = tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)
            else:
                with torch.enable_grad():
                    copy = tensor.to(dtype)
            self._copies[id(tensor)] = tensor, copy
        return self._copies[id(tensor)][1]


def _is_narrow_type(tensor_type: object) -> bool:
    """For the old spellings `x.type(torch.FloatTensor)` and `x.type("torch.FloatTensor")`."""
    return str(getattr(tensor_type, "__name__", tensor_type)).endswith(_NARROW_TYPE_NAMES)
