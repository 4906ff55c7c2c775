"""Words of a fixed length: graphs with too many nodes to list."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...inputs import keeps_labels
from ...validity import Validity
from ..arguments import require_count
from ..euclidean import Manifold
from ..spectra.hamming import HammingSpectrum
from .indexed import require_indices


@dataclass(frozen=True)
class HammingGraph(Manifold):
    """Rows of ``dim`` symbols, each from 0 to ``symbols - 1``. The distance counts the places that differ.

    ``chordal`` is its square root.

    :param dim: The length of a word.
    :param symbols: The size of the alphabet.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    dim: int
    symbols: int

    size_class = "finite"

    def __post_init__(self) -> None:
        require_count(self, "dim")
        require_count(self, "symbols", smallest=2)

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        return Validity.HILBERTIAN if self.dim == 1 else Validity.NEGATIVE_TYPE

    @property
    def width(self) -> int:
        return self.dim

    @property
    def embedding_width(self) -> int:
        return self.dim if self.symbols == 2 else self.dim * self.symbols

    def prepare(self, x: Tensor) -> Tensor:
        self._check_width(x)
        require_indices(x, self.symbols, "the points", "a symbol")
        return x.detach()

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return (x != y).sum(-1).to(x.dtype)

    def prepared_pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cdist(x, y, p=0)

    def spectrum(self, normalized: bool = True) -> HammingSpectrum:
        """The graph's Laplacian, for ``IntrinsicMaternKernel``.

        :param normalized: Whether to divide by the degrees.
        :meta private:
        """
        return HammingSpectrum(self, normalized)

    def embed_prepared(self, x: Tensor) -> Tensor:
        if self.symbols == 2:
            return x
        one_hot = x.unsqueeze(-1) == torch.arange(self.symbols, device=x.device)
        return one_hot.flatten(-2).to(x.dtype) * math.sqrt(0.5)

    def random(self, n: int, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        return torch.randint(self.symbols, (n, self.dim), **options).to(dtype or torch.get_default_dtype())

    @keeps_labels
    def from_strings(self, words: Iterable[Sequence[Any]], *, alphabet: Sequence[Any]) -> Tensor:
        """Points from strings, or other sequences, over ``alphabet``: ``"ACGT"``, for example.

        :param words: Sequences of ``dim`` symbols each.
        :param alphabet: The symbols, in the order of their numbers.
        :return: Points ``(len(words), dim)``.
        :raises ValueError: For an alphabet of another size, or a word of another length or with other
            symbols.
        """
        codes = {symbol: code for code, symbol in enumerate(alphabet)}
        if not len(codes) == len(alphabet) == self.symbols:
            raise ValueError(
                f"{self!r} needs an alphabet of {self.symbols} different symbols, not {alphabet!r}."
            )
        rows = []
        for row, word in enumerate([words] if isinstance(words, str) else words):
            if len(word) != self.dim or not codes.keys() >= set(word):
                raise ValueError(
                    f"Row {row} of the words is {word!r}, but must be {self.dim} symbols from {alphabet!r}. "
                    "For words of any length, use MetricSpace.from_objects."
                )
            rows.append([codes[symbol] for symbol in word])
        return torch.tensor(rows, dtype=torch.float64).reshape(-1, self.dim)


@dataclass(frozen=True)
class Hypercube(HammingGraph):
    """Rows of ``dim`` zeros and ones: the Hamming graph on two symbols.

    :param dim: The number of bits.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    symbols: int = field(default=2, init=False, repr=False)
