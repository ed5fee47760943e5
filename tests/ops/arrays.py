"""Seeded inputs. The GPU's tests use them too, and run without the native core."""

import ml_dtypes
import numpy as np

from whimbrel.checkpoints.matrix import Matrix


def normal(*shape, seed=0):
    """Values that every float type holds exactly, so that only the kernels' own rounding shows."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return (np.round(values * 32) / 32).astype(ml_dtypes.bfloat16).astype(np.float32)


def matrix(values, name="w"):
    return Matrix.of_array(name, values)


def integers(rows):
    return np.array(rows, np.int32).reshape(len(rows), -1)
