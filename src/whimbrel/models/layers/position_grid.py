"""Learned positions for a square grid of patches, stretched over a picture of another shape."""

from functools import reduce
from itertools import product
from operator import add

import numpy as np

from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.ops.interface import Tensor


class PositionGrid:
    """Bilinear interpolation, as torch's: with `align_corners`, or else with `antialias`."""

    def __init__(self, builder: LayerBuilder, name: str, side: int, width: int, *, align_corners: bool) -> None:
        self.ops, self.side, self.align_corners = builder.ops, side, align_corners
        self.table = builder.embedding(name, side**2, width)

    def __call__(self, places: np.ndarray) -> Tensor:
        """`places` is [patches, 2]: the row and column of each of a picture's patches, in any order."""
        upload = self.ops.upload
        terms = (
            self.table(upload(row * self.side + column)) * upload(row_weight * column_weight)
            for (row, row_weight), (column, column_weight) in product(*map(self._neighbours, places.T))
        )
        return reduce(add, terms)

    def _neighbours(self, places: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Along one axis: a column of learned places and one of their weights, for the nearest, the next, and so on."""
        count = int(places.max()) + 1
        if self.align_corners:
            centers, reach = np.linspace(0, self.side - 1, count), 1.0
        else:
            step = self.side / count
            centers, reach = (np.arange(count) + 0.5) * step - 0.5, max(step, 1)
        weights = (1 - np.abs(np.arange(self.side) - centers[:, None]) / reach).clip(min=0)
        weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
        num_neighbours = np.count_nonzero(weights, axis=1).max()
        nearest = np.argsort(-weights, axis=1, kind="stable")[places, :num_neighbours].astype(np.int32)
        return [(each[:, None].copy(), weights[places, each][:, None]) for each in nearest.T]
