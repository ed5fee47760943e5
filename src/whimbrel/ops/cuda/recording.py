"""Fuse neighbouring ops of a trace, and launch them again without the model's Python.

An op's function takes torch tensors by position, and returns one, several or none.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from whimbrel.ops.cuda.kernels.norms import add_and_norm, norm
from whimbrel.ops.cuda.kernels.rotary import rotate, write_kv
from whimbrel.ops.trace import Op, Trace, TracedTensor


class Recording:
    def __init__(self, trace: Trace) -> None:
        trace = _fused(trace)
        self.inputs, self.ops, self.result = trace.inputs, trace.ops, trace.result
        self.result_origin = trace.origin_of(trace.result)
        self._last_uses = trace.last_uses()

    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        values = dict(zip(self.inputs, tensors, strict=True))
        for op, spent in self._last_uses.items():
            values.update(zip(op.outs, launch(op, values), strict=True))
            for x in spent:
                del values[x]
        return values.get(self.result, self.result.array)


def launch(op: Op, values: dict[TracedTensor, Tensor]) -> Sequence[Tensor]:
    """Run one op on `values` and on its constants. Gives a tensor for each of its outputs."""
    results = op.function(*(values.get(arg, arg.array) if isinstance(arg, TracedTensor) else arg for arg in op.args))
    return [results] if isinstance(results, Tensor) else results or ()


def _fused(trace: Trace) -> Trace:
    """Fold a norm into the sum before it or the rotation after it, and a rotation into the KV write after it.

    The ops that come in are changed.
    """
    num_readers = trace.count_readers()
    sources = {x: op for op in trace.ops for x in op.outs}
    dropped = set()

    def source(x: TracedTensor, function: Callable[..., Any], may_share: bool = False) -> Op | None:
        op = sources.get(x)
        is_free = op is not None and op not in dropped and (may_share or num_readers[x] == 1)
        return op if op and is_free and op.function is function else None

    for op in trace.ops:
        if op.function is norm and (add := source(op.args[0], operator.add, may_share=True)):
            # The norm moves up to the sum, where only constants are sure to exist already.
            if isinstance(add.args[1], TracedTensor) and all(x.array is not None for x in list(op.inputs)[1:]):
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
    return replace(trace, ops=[op for op in trace.ops if op not in dropped])
