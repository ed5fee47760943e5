"""What a recurrent layer carries from one token to the next."""

from dataclasses import dataclass

from whimbrel.models.batch import Batch
from whimbrel.ops.interface import Handle, Tensor


@dataclass(frozen=True)
class StatePool:
    """One pool's place in the model's `StateSpec`. A layer may own several."""

    index: int

    def pool(self, batch: Batch) -> Handle:
        assert batch.state is not None
        return batch.state.pools[self.index]

    def links(self, batch: Batch) -> Tensor:
        assert batch.state is not None
        return batch.state.links
