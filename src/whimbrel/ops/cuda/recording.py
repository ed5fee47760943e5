"""Note the ops of a function once, fuse neighbours, and launch them again without the model's Python."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from torch import Tensor

from whimbrel.ops.cuda.kernels.norms import add_and_norm, norm
from whimbrel.ops.cuda.kernels.rotary import rotate, write_kv


class Arithmetic(Protocol):
    def combine(
        self, function: Callable[[Any, Any], Tensor], left: "TracedTensor", right: "TracedTensor | float"
    ) -> "TracedTensor": ...


class TracedTensor:
    """The GPU's tensor. While a function is being recorded it has no values, only a place in the recording."""

    __slots__ = ("ops", "tensor")
    __array_ufunc__ = None

    def __init__(self, ops: Arithmetic, tensor: Tensor | None = None) -> None:
        self.ops, self.tensor = ops, tensor

    def __add__(self, other: "TracedTensor | float") -> "TracedTensor":
        return self.ops.combine(operator.add, self, other)

    def __mul__(self, other: "TracedTensor | float") -> "TracedTensor":
        return self.ops.combine(operator.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A replay would skip this: models compute only through `ops`, and never branch on a tensor.")

    __bool__ = __array__ = __torch_function__


@dataclass(eq=False)
class Op:
    function: Callable[..., Any]  # of torch tensors; it returns one, several or none
    args: tuple[Any, ...]
    outs: tuple[TracedTensor, ...]
    rows_like: TracedTensor  # the argument whose number of rows that of the outputs follows

    @property
    def inputs(self) -> Iterator[TracedTensor]:
        return (arg for arg in self.args if isinstance(arg, TracedTensor))

    def run(self, values: dict[TracedTensor, Tensor]) -> None:
        results = self.function(
            *(values.get(arg, arg.tensor) if isinstance(arg, TracedTensor) else arg for arg in self.args)
        )
        values.update(zip(self.outs, [results] if isinstance(results, Tensor) else results or (), strict=True))


class Recording:
    def __init__(self, inputs: list[TracedTensor], ops: list[Op], result: TracedTensor) -> None:
        self.inputs, self.ops, self.result = inputs, _fused(ops, result), result
        last_use = {rows: op for op in self.ops for rows in (*op.inputs, *op.outs) if rows is not result}
        self._spent: dict[Op, list[TracedTensor]] = {op: [] for op in self.ops}
        for rows, op in last_use.items():
            self._spent[op].append(rows)
        origins = {rows: index for index, rows in enumerate(inputs)}
        for op in ops:
            if op.rows_like in origins:
                origins.update(dict.fromkeys(op.outs, origins[op.rows_like]))
        self.result_origin = origins.get(result)  # the input whose number of rows that of the result follows

    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        values = dict(zip(self.inputs, tensors, strict=True))
        for op in self.ops:
            op.run(values)
            for rows in self._spent[op]:
                values.pop(rows, None)
        return values.get(self.result, self.result.tensor)


def _fused(ops: list[Op], result: TracedTensor) -> list[Op]:
    """Fold a norm into the sum before it or the rotation after it, and a rotation into the KV write after it.

    The ops that come in are changed.
    """
    num_readers = Counter([result, *(rows for op in ops for rows in op.inputs)])
    sources = {rows: op for op in ops for rows in op.outs}
    dropped = set()

    def source(rows: TracedTensor, function: Callable[..., Any], may_share: bool = False) -> Op | None:
        op = sources.get(rows)
        is_free = op is not None and op not in dropped and (may_share or num_readers[rows] == 1)
        return op if op and is_free and op.function is function else None

    for op in ops:
        if op.function is norm and (add := source(op.args[0], operator.add, may_share=True)):
            # The norm moves up to the sum, where only constants are sure to exist already.
            if isinstance(add.args[1], TracedTensor) and all(rows.tensor is not None for rows in list(op.inputs)[1:]):
                add.function, add.args, add.outs = add_and_norm, add.args + op.args[1:], add.outs + op.outs
                dropped.add(op)
        elif op.function is rotate and (before := source(op.args[0], norm)):
            x, weight, bias, eps, _ = before.args
            if bias is None:
                op.args = (x, *op.args[1:], weight, eps)
                dropped.add(before)
        elif op.function is write_kv and (before := source(op.args[3], rotate)):
            op.args = op.args[:3] + before.args
            dropped.add(before)
    return [op for op in ops if op not in dropped]
