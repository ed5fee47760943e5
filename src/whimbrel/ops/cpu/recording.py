"""Fuse neighbouring ops of a trace, and make of them a program that the core replays.

An op's function is the name of one in csrc/ops/ops.h. Its kwargs are in that one's order; None is an absent tensor.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from whimbrel.ops.trace import Op, Trace, TracedTensor

if TYPE_CHECKING:
    from whimbrel.ops.cpu._core import Core, ThreadPool


class Recording:
    def __init__(self, core: "Core", trace: Trace) -> None:
        self.trace = trace = _fused(trace)  # kept, since the program points into its weights and constants
        tensors = [*trace.inputs, *(x for op in trace.ops for x in (*op.inputs, *op.outs)), trace.result]
        registers = {x: number for number, x in enumerate(dict.fromkeys(tensors))}
        self.result_register = registers[trace.result]
        self.program = core.Program(len(registers))
        for x, number in registers.items():
            if x.array is not None:
                self.program.bind(number, x.array)
        for op, spent in trace.last_uses().items():
            args = [_argument(arg, registers) for arg in op.kwargs.values()]
            getattr(self.program, op.function)(registers[op.outs[0]], *args)
            for x in spent:
                self.program.release(registers[x])

    def replay(self, pool: "ThreadPool", arrays: list[np.ndarray]) -> np.ndarray:
        return self.program.run(pool, arrays, self.result_register)


def _argument(arg: Any, registers: dict[TracedTensor, int]) -> Any:
    if isinstance(arg, TracedTensor):
        return registers[arg]
    return -1 if arg is None else arg


def _fused(trace: Trace) -> Trace:
    """Fold a norm into the product or rotation that reads it, and a sum into the product that feeds it.

    Each saves a trip through memory, and none changes a bit.
    """
    num_readers = trace.count_readers()
    pending: dict[TracedTensor, Op] = {}  # by output, in order

    def sole_source(x: TracedTensor, function: str) -> Op | None:
        source = pending.get(x)
        return source if source and source.function == function and num_readers[x] == 1 else None

    for op in trace.ops:
        if op.function in ("linear", "rotate") and (norm := sole_source(op.kwargs["x"], "norm")):
            del pending[norm.outs[0]]
            op = replace(op, kwargs=op.kwargs | norm.kwargs)
        elif op.function == "add":
            product = sole_source(op.kwargs["right"], "linear")
            if product and product.kwargs["residual"] is None:
                del pending[product.outs[0]]
                op = replace(product, kwargs=product.kwargs | {"residual": op.kwargs["left"]}, outs=op.outs)
        pending[op.outs[0]] = op
    return replace(trace, ops=list(pending.values()))
