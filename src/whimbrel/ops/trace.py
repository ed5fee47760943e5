"""Note which ops a function runs, so that a backend can fuse them and replay them without the model's Python."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, Protocol, TypeAlias

Operator: TypeAlias = Literal["add", "multiply"]


class Arithmetic(Protocol):
    def combine(self, op: Operator, left: "TracedTensor", right: "TracedTensor | float") -> "TracedTensor": ...


class TracedTensor:
    """A backend's tensor. While a function is being traced it has no array, only a place in the trace."""

    __slots__ = ("array", "ops", "row_origin")
    __array_ufunc__ = None

    def __init__(self, ops: Arithmetic, array: Any = None, row_origin: object = None) -> None:
        self.ops = ops
        self.array = array  # numpy's on a CPU, torch's on a GPU
        # Stands for one input or constant, and is shared by all the tensors whose number of rows follows its own.
        self.row_origin = row_origin or object()

    def __add__(self, other: "TracedTensor | float") -> "TracedTensor":
        return self.ops.combine("add", self, other)

    def __mul__(self, other: "TracedTensor | float") -> "TracedTensor":
        return self.ops.combine("multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A replay would skip this: models compute only through `ops`, and never branch on a tensor.")

    __bool__ = __array__ = __torch_function__


@dataclass(eq=False)
class Op:
    function: Any  # whatever tells the backend which kernel to run
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    outs: tuple[TracedTensor, ...] = ()

    @property
    def inputs(self) -> Iterator[TracedTensor]:
        return (arg for arg in (*self.args, *self.kwargs.values()) if isinstance(arg, TracedTensor))


@dataclass(frozen=True)
class Trace:
    inputs: list[TracedTensor]
    ops: list[Op]
    result: TracedTensor

    def origin_of(self, x: TracedTensor) -> int | None:
        """The index of the input whose rows x follows. None if it follows a constant."""
        return next((index for index, each in enumerate(self.inputs) if each.row_origin is x.row_origin), None)

    def count_readers(self) -> Counter[TracedTensor]:
        """The caller counts as one reader of the result."""
        return Counter([self.result, *(x for op in self.ops for x in op.inputs)])

    def last_uses(self) -> dict[Op, list[TracedTensor]]:
        """For each op, the tensors whose memory is free once it has run."""
        last_user = {x: op for op in self.ops for x in (*op.inputs, *op.outs)}
        spent: dict[Op, list[TracedTensor]] = {op: [] for op in self.ops}
        for x, op in last_user.items():
            if x.array is None and x is not self.result:
                spent[op].append(x)
        return spent


class Tracer:
    """Makes the ops of one backend, and notes them while a function is being traced."""

    def __init__(self, ops: Arithmetic) -> None:
        self._ops = ops
        self._noted: list[Op] | None = None

    @property
    def is_tracing(self) -> bool:
        return self._noted is not None

    def trace(self, function: Callable[..., TracedTensor], num_inputs: int) -> Trace:
        inputs = [TracedTensor(self._ops) for _ in range(num_inputs)]
        noted: list[Op] = []
        self._noted = noted
        try:
            result = function(*inputs)
        finally:
            self._noted = None
        return Trace(inputs, noted, result)

    def note(self, op: Op, num_outs: int = 1, rows_like: TracedTensor | None = None) -> Op:
        """Give the op its outputs, whose rows follow those of `rows_like`, or else of its first tensor.

        If no function is being traced, the caller must run the op and fill them.
        """
        source = next(op.inputs) if rows_like is None else rows_like
        op.outs = tuple(TracedTensor(self._ops, None, source.row_origin) for _ in range(num_outs))
        if self._noted is not None:
            self._noted.append(op)
        return op
