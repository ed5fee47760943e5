"""Note the ops of a function, fuse neighbours, and make of them a program that the core replays."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NoReturn, Protocol

import numpy as np


class Arithmetic(Protocol):
    def combine(self, op: str, left: "TracedTensor", right: "TracedTensor | float") -> "TracedTensor": ...


class TracedTensor:
    """The CPU's tensor. While a function is being recorded it has no array, only a place in the program."""

    __slots__ = ("array", "ops")
    __array_ufunc__ = None

    def __init__(self, ops: Arithmetic, array: np.ndarray | None = None) -> None:
        self.ops, self.array = ops, array

    def __add__(self, other: "TracedTensor | float") -> "TracedTensor":
        return self.ops.combine("add", self, other)

    def __mul__(self, other: "TracedTensor | float") -> "TracedTensor":
        return self.ops.combine("multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A replay would skip this: models compute only through `ops`, and never branch on a tensor.")

    __bool__ = __array__ = __torch_function__


@dataclass
class Op:
    name: str  # of a function in csrc/ops/ops.h
    out: TracedTensor
    args: dict[str, Any]  # in that function's order; None is an absent tensor

    @property
    def inputs(self) -> Iterator[TracedTensor]:
        return (arg for arg in self.args.values() if isinstance(arg, TracedTensor))


class Recording:
    def __init__(self, core: ModuleType, inputs: list[TracedTensor], ops: list[Op], result: TracedTensor) -> None:
        self.ops = _fused(ops, result)  # kept, since the program points into their weights and constants
        registers = {rows: number for number, rows in enumerate(inputs)}
        last_use: dict[TracedTensor, Op] = {}
        for op in self.ops:
            for rows in (*op.inputs, op.out):
                registers.setdefault(rows, len(registers))
                last_use[rows] = op
        self.result_register = registers.setdefault(result, len(registers))
        self.program = core.Program(len(registers))
        for rows, number in registers.items():
            if rows.array is not None:
                self.program.bind(number, rows.array)
        for op in self.ops:
            args = [
                registers[arg] if isinstance(arg, TracedTensor) else -1 if arg is None else arg
                for arg in op.args.values()
            ]
            getattr(self.program, op.name)(registers[op.out], *args)
            for rows in {*op.inputs, op.out}:
                if last_use[rows] is op and rows.array is None and rows is not result:
                    self.program.release(registers[rows])

    def replay(self, pool: Any, arrays: list[np.ndarray]) -> np.ndarray:
        return self.program.run(pool, arrays, self.result_register)


def _fused(ops: list[Op], result: TracedTensor) -> list[Op]:
    """Fold a norm into the product or rotation that reads it, and a sum into the product that feeds it.

    Each saves a trip through memory, and none changes a bit.
    """
    num_readers = Counter([result, *(rows for op in ops for rows in op.inputs)])
    pending: dict[TracedTensor, Op] = {}  # by output, in order

    def sole_source(rows: TracedTensor, name: str) -> Op | None:
        source = pending.get(rows)
        return source if source and source.name == name and num_readers[rows] == 1 else None

    for op in ops:
        if op.name in ("linear", "rotate") and (norm := sole_source(op.args["x"], "norm")):
            del pending[norm.out]
            op = Op(op.name, op.out, op.args | norm.args)
        elif op.name == "add":
            product, residual = sole_source(op.args["right"], "linear"), op.args["left"]
            if product and product.args["residual"] is None:
                del pending[product.out]
                op = Op("linear", op.out, product.args | {"residual": residual})
        pending[op.out] = op
    return list(pending.values())
