"""The settings of rotary positions."""

from typing import Annotated, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from whimbrel.checkpoints.configs.section import DERIVED, Count, NotNegative, Positive, Section, Values, renamed

_Theta = Annotated[float, Meta(gt=1, le=1e38, description="a finite number above 1")]


class RopeConfig(Section, frozen=True):
    """`divisors` is how a GGUF file has Llama 3's stretch: one for each frequency."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional", "divisors"] = "default"
    rope_theta: _Theta = 1e4
    partial_rotary_factor: Positive = 1.0
    max_position_embeddings: Count = 1  # the decoder's, which `with_rope_parameters` hands down
    original_max_position_embeddings: Count = DERIVED
    factor: Positive = DERIVED
    attention_factor: Positive | None = None
    mrope_section: tuple[Count, ...] = (16, 24, 24)
    # llama3
    low_freq_factor: Positive = DERIVED
    high_freq_factor: Positive = DERIVED
    # yarn
    beta_fast: NotNegative = 32.0
    beta_slow: NotNegative = 1.0
    mscale: NotNegative = 0.0
    mscale_all_dim: NotNegative = 0.0
    truncate: bool = True
    llama_4_scaling_beta: NotNegative = 0.0  # Ministral 3's queries grow with their position
    # longrope
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()

    divisors: tuple[Positive, ...] = ()

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        values = renamed(values, rope_type="type")
        if values.get("rope_type") in ("mrope", "axial"):  # these name the axes, which the family knows
            return values | {"rope_type": "default"}
        return values

    def derived(self) -> Values:
        original = self.original_max_position_embeddings or self.max_position_embeddings
        stretch = self.max_position_embeddings / original
        factor = {"linear": None, "llama3": None, "yarn": stretch, "longrope": stretch}.get(self.rope_type, 1.0)
        return {"original_max_position_embeddings": original, "factor": factor}

    def check(self) -> None:
        needed = {"linear": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}
        for key in needed.get(self.rope_type, []):
            self.require(getattr(self, key), key, f"the RoPE of type {self.rope_type} needs")
        self.check_partial()

    def check_partial(self) -> None:
        if self.rope_type != "proportional":
            self.require(self.partial_rotary_factor == 1, "partial_rotary_factor", "is not supported; it must be 1")

    def check_fits(self, head_dim: int) -> None:
        count = self.rotary_dim(head_dim) // 2
        keys = {"longrope": ("short_factor", "long_factor"), "divisors": ("divisors",)}.get(self.rope_type, ())
        for key in keys:
            self.require(len(getattr(self, key)) == count, key, f"must have {count} numbers")

    def rotary_dim(self, head_dim: int) -> int:
        """How many of a head's elements turn."""
        return head_dim

    def for_context(self, max_model_len: int | None) -> Self:
        """LongRoPE has factors for short sequences and for long ones, and transformers switches as a sequence grows.

        Every cached key would then be stale. So one set holds for all of a server's tokens, and its context decides.
        """
        if self.rope_type == "longrope" and (max_model_len or 0) > self.original_max_position_embeddings:
            return replace(self, short_factor=self.long_factor)
        return self


class PartialRopeConfig(RopeConfig, frozen=True):
    """Of a family in which only the first `partial_rotary_factor` of a head turns."""

    def check_partial(self) -> None:
        self.require(self.partial_rotary_factor <= 1, "partial_rotary_factor", "must be 1 at most")

    def check_fits(self, head_dim: int) -> None:
        size = self.rotary_dim(head_dim)
        self.require(size and size % 2 == 0, "partial_rotary_factor", f"must take an even part of {head_dim} elements")
        super().check_fits(head_dim)

    def rotary_dim(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor)


def with_rope_parameters(values: Values, default: RopeConfig) -> Values:
    """Before transformers 5, `rope_theta` stood beside a `rope_scaling`, and users still add that to newer files."""
    parameters = values.get("rope_parameters")
    rope = values.get("rope_scaling") or parameters or {}
    if not isinstance(rope, dict):
        return values | {"rope_parameters": rope}
    fallbacks = {
        "rope_theta": parameters.get("rope_theta") if isinstance(parameters, dict) else None,
        "max_position_embeddings": values.get("max_position_embeddings"),
    }
    beside = {key: values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    overrides = {"original_max_position_embeddings": values.get("original_max_position_embeddings")}
    merged = {"rope_theta": default.rope_theta}
    for source in (fallbacks, beside, rope, overrides):
        merged |= {key: value for key, value in source.items() if value is not None}
    return values | {"rope_parameters": merged}


class WithRope(Section, frozen=True):
    """A subclass sets its default theta as `rope_parameters: RopeConfig = RopeConfig(rope_theta=...)`."""

    rope_parameters: RopeConfig = RopeConfig()

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        return with_rope_parameters(values, cls.default("rope_parameters"))
