"""Keep costly results that depend only on their arguments' values, such as distances during a fit."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .recompute import needing_gradients
from .stamp import Stamp

Result = TypeVar("Result")

# 256 MB in float64: one triangle of a matrix of 8,000 points.
_BUDGET = 2**25
# What keeping an entry costs besides its numbers, so that many small ones are bounded too.
_OVERHEAD = 128


def _fingerprint(x: Tensor) -> Hashable:
    digest = hashlib.sha256(x.detach().cpu().contiguous().numpy().ravel().data).digest()
    return digest, x.shape, x.dtype, x.device


class PairMemo:
    """The most recently used results of one function of two tensors."""

    def __init__(self) -> None:
        self._results: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._entries = 0
        self._lock = threading.Lock()

    def __call__(self, function: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
        """``function(x, y)``, computed afresh if it is new or a gradient is needed."""
        if needing_gradients((x, y)):
            return function(x, y)
        key = _fingerprint(x), _fingerprint(y)
        with self._lock:
            if key in self._results:
                self._results.move_to_end(key)
                return self._results[key].clone()
        with torch.no_grad():
            result = function(x, y)
        with self._lock:
            if key not in self._results:
                self._results[key] = result.clone()
                self._entries += result.numel() + _OVERHEAD
            while self._entries > _BUDGET:
                self._entries -= self._results.popitem(last=False)[1].numel() + _OVERHEAD
        return result


class TensorMemo(Generic[Result]):
    """The structure last found in each tensor, for as long as that tensor lives: a fit asks at every step.

    That there is none is remembered without a copy of the values. To miss a structure costs only time.
    """

    def __init__(self) -> None:
        self._last = WeakTensorKeyDictionary()

    def __call__(self, find: Callable[[], Result | None], tensor: Tensor, settings: object) -> Result | None:
        """``find()``, which depends only on the values of ``tensor`` and on ``settings``."""
        stamp, result = self._last.get(tensor, (None, None))
        settings = settings, torch.is_inference_mode_enabled()
        if stamp is None or not stamp.holds([tensor] * (result is not None), settings):
            result = find()
            self._last[tensor] = Stamp([tensor] * (result is not None), settings), result
        return result
