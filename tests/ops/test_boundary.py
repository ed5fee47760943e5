"""The core refuses whatever does not fit, before it touches memory. Under AddressSanitizer this shows more."""

from contextlib import suppress
from random import Random

import numpy as np
import pytest

from tests.ops.factories import every_instruction_set
from tests.ops.quantized import ENCODINGS
from whimbrel.checkpoints.matrix import Quantized
from whimbrel.ops.cpu.grouped import core_encoding
from whimbrel.ops.cpu.native import load_core
from whimbrel.ops.interface import scan_state_floats

pytestmark = every_instruction_set
SIZES = (1, 2, 3, 7, 16, 17, 32, 33, 48, 70)
WILD_NUMBERS = (-(2**63), -(2**31), -1, 0, 1, 5, 2**31 - 1, 2**62, 2**63 - 1)
WILD_FLOATS = (np.nan, np.inf, -np.inf, 0.0, -1.0, 1e-40, 3e38)


class Calls:
    """Makes a fitting call of each op, with sizes drawn at random."""

    def __init__(self, core, seed):
        self.core, self.random, self.rng = core, Random(seed), np.random.default_rng(seed)

    def floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def indices(self, end, *shape):
        return self.rng.integers(0, end, shape, np.int32)

    def filled(self, layout):
        layout.attach(self.rng.integers(0, 256, layout.num_bytes, np.uint8))
        return layout

    def encoding(self, may_order=True):
        pick = self.random.choice
        order = pick((None, np.zeros(1))) if may_order else None
        return core_encoding(self.core, Quantized(pick(ENCODINGS), None, order))

    def fitting(self):
        core, floats, indices, pick = self.core, self.floats, self.indices, self.random.choice
        rows, width, outputs, heads, head_dim = pick(SIZES), pick(SIZES), pick(SIZES), pick((1, 3)), 2 * pick(SIZES)
        precision, activation, is_gated = (
            pick(list(core.Precision)[:5]),
            pick(list(core.Activation)),
            pick((False, True)),
        )
        kv_precision = pick((core.Precision.float32, core.Precision.bfloat16))
        x, norm, keys = floats(rows, width), [floats(1, width), floats(1, width), 1e-6], floats(rows, heads * head_dim)
        encoding = self.encoding()
        precision = pick((precision, encoding))
        up = self.filled(core.Weight(precision, outputs, width, is_gated))
        down = self.filled(core.Weight(precision, width, outputs, False))
        table = self.filled(core.Table(pick(list(core.Precision)[:3]), outputs, width))
        latent_dim, is_clamped = pick((0, head_dim // 2)), pick((False, True))
        pages = self.filled(
            core.Pages(
                kv_precision if latent_dim else pick((kv_precision, core.Precision.int16, core.Precision.int8)),
                4,
                32,
                heads,
                head_dim,
                latent_dim,
            )
        )
        key_ranges = np.hstack([indices(3, rows, 1), np.sort(indices(32 * 10 + 1, rows, 2))])
        slots = self.rng.permutation(128)[:rows, None].astype(np.int32)
        # Each sequence starts from zeros, so a call can be repeated.
        links = np.hstack([indices(2, rows, 1) - 2, np.full((rows, 1), -1, np.int32)])
        links[-1, 1] = 1
        tails = self.filled(core.States(2, 3 * width))
        matrices = self.filled(core.States(2, scan_state_floats(2 * heads, head_dim, width)))
        steps = floats(rows, 2 * heads)
        rule = pick(([steps, floats(2, 2 * heads)], [None, floats(3, 2 * heads)]))
        return {
            "linear": [x, up, floats(1, outputs * (1 + is_gated)), activation, *norm, floats(rows, outputs)],
            "rescore": [floats(rows, outputs), x, table, 4],
            "linear_by_head": [floats(rows, 2 * width), [up, up]],
            "sigmoid_ids": [floats(rows, 4 * width), floats(1, 4 * width), 2, 4, 2],
            "sigmoid_shares": [x, indices(width, rows, 2), True, 1e-20, 2.5],
            "top_ids": [x, 1],
            "softmax_shares": [x, indices(width, rows, 2), True],
            "experts": [
                x,
                indices(2, rows, 2),
                floats(rows, 2),
                [up, up] if is_clamped else pick(([], [up, up])),
                [up, up],
                [down, down],
                activation,
                floats(2, 2 * outputs) if is_clamped else None,
                floats(2, width) if is_clamped else None,
                7.0,
            ],
            "embed": [indices(outputs, rows, 1), table],
            "embed_grouped": [
                indices(outputs, rows, 1),
                self.filled(core.Weight(self.encoding(False), outputs, width, False)),
            ],
            "take_rows": [x, indices(rows, outputs, 2)],
            "put_rows": [x, indices(rows, outputs, 1), floats(outputs, width)],
            "columns": [x, width // 2, 1],
            "join": [x, keys],
            "reshape": [x, rows],
            "add": [x, floats(1, width)],
            "multiply": [x, floats(rows, 1)],
            "activate": [x, activation],
            "clamp": [x, -1.0, 1.0],
            "norm": [x, *norm],
            "rotation": [indices(99, rows, 3), floats(3, head_dim), 1.0],
            "convolve": [x, floats(4, width), floats(1, width), core.Activation.silu, tails, links],
            "scan": [keys, keys, floats(rows, 2 * heads * width), steps, *rule, head_dim, matrices, links],
            "rotate": [keys, floats(rows, 2 * pick((2, head_dim))), 1, head_dim, floats(1, head_dim), None, 1e-6],
            "write_kv": [pages, keys, None if latent_dim else keys, slots],
            "paged_attention": [
                floats(rows, 2 * heads * head_dim),
                pages,
                indices(4, 12, 1),
                key_ranges,
                0.1,
                pick((None, floats(1, 2 * heads))),
                pick((0.0, 5.0)),
            ],
            "attention": [keys, keys, keys, np.sort(indices(rows + 1, rows, 2)), head_dim, 0.1, kv_precision],
        }

    def spoiled(self, argument):
        pick = self.random.choice
        if isinstance(argument, np.ndarray):
            rows, width = argument.shape
            wild = argument.copy()
            wild.flat[pick(range(wild.size))] = pick(
                WILD_FLOATS if wild.dtype == np.float32 else (-2, -1, 999, 2**31 - 1)
            )
            other_type = argument.view(np.int32 if argument.dtype == np.float32 else np.float32)
            resized = [
                np.resize(argument, shape)
                for shape in [
                    (rows - 1, width),
                    (rows + 1, width),
                    (rows, width - 1),
                    (rows, width + 1),
                    (0, width),
                    (rows, 0),
                ]
            ]
            return pick(
                [None, wild, wild, other_type, argument[::-1], argument[:, ::-1], argument.astype(np.float16), *resized]
            )
        if isinstance(argument, list):
            return pick([[], argument[:1], [*argument[:1], self.core.Weight(self.core.Precision.int8, 3, 3, False)]])
        if isinstance(argument, self.core.Weight | self.core.Table | self.core.Pages | self.core.States):
            others = [other for call in self.fitting().values() for other in call if type(other) is type(argument)]
            return pick([None, *others])
        return {int: pick(WILD_NUMBERS), float: pick(WILD_FLOATS)}.get(type(argument), argument)


def run(core, pool, name, arguments):
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    program, registers = core.Program(len(arrays) + 1), iter(range(len(arrays)))
    numbered = [next(registers) if isinstance(each, np.ndarray) else -1 if each is None else each for each in arguments]
    getattr(program, name)(len(arrays), *numbered)
    return program.run(pool, arrays, len(arrays))


def test_an_op_with_spoiled_arguments_is_refused_or_done_and_leaves_the_core_whole(isa, num_seeds=30):
    core = load_core(isa)
    pool, num_refused = core.ThreadPool(2), 0
    for seed in range(num_seeds):
        calls = Calls(core, seed)
        for name, arguments in calls.fitting().items():
            before = run(core, pool, name, arguments).tobytes()
            for place in range(len(arguments)):
                spoiled = [*arguments[:place], calls.spoiled(arguments[place]), *arguments[place + 1 :]]
                try:
                    run(core, pool, name, spoiled)
                except (ValueError, TypeError):
                    num_refused += 1
            assert run(core, pool, name, arguments).tobytes() == before, (name, seed)
    assert num_refused > 20 * num_seeds


def test_a_draw_with_wild_values_gives_a_token_of_the_vocabulary_or_none(isa, num_seeds=300):
    core = load_core(isa)
    pool, num_drawn = core.ThreadPool(1), 0
    for seed in range(num_seeds):
        calls = Calls(core, seed)
        pick, size = calls.random.choice, calls.random.choice((*SIZES, 300))
        ids = calls.indices(size, 3)
        mask = calls.rng.integers(-(2**31), 2**31, -(-size // 32), np.int32)
        draw = [0.7, pick((0, 3)), pick((0.5, 1.0)), 0.01, 0.5, 1.1, ids, ids, calls.floats(3), mask]
        place, logits = pick(range(len(draw))), calls.floats(1, size)
        is_array = isinstance(draw[place], np.ndarray)
        draw[place] = pick([draw[place][1:], draw[place] + 999]) if is_array else calls.spoiled(draw[place])
        logits[0, pick(range(size))] = pick(WILD_FLOATS)
        with suppress(ValueError):
            assert -1 <= pool.sample(logits, [0], [tuple(draw)])[0] < size
            num_drawn += 1
    assert num_drawn > num_seeds / 3


def test_sizes_that_would_wrap_around_are_refused(isa):
    core = load_core(isa)
    float32, huge = core.Precision.float32, np.broadcast_to(np.float32(1), (2**40, 1))
    for make in (
        lambda: core.Pages(float32, 2**20, 2**20, 2**11, 2**10, 0),  # 2^64 bytes, which is 0
        lambda: core.Table(float32, 2**31 - 1, 2**31 - 1),
        lambda: core.Weight(float32, 2**31 - 1, 2**31 - 1, True),
        lambda: run(core, core.ThreadPool(1), "activate", [huge, core.Activation.none]),
    ):
        with pytest.raises(ValueError, match=r"out of range|too many rows"):
            make()


def test_a_program_forgets_its_inputs_and_never_writes_to_them(isa):
    core = load_core(isa)
    pool, program, x = core.ThreadPool(1), core.Program(3), np.ones((2, 3), np.float32)
    program.add(2, 0, 1)
    assert program.run(pool, [x, x], 2).tolist() == (2 * x).tolist()
    with pytest.raises(ValueError, match="do not fit"):
        program.run(pool, [x], 2)
    program, table = core.Program(3), Calls(core, 0).filled(core.Table(core.Precision.float32, 3, 3))
    program.rescore(2, 0, 1, table, 1)
    assert program.run(pool, [x, x], 2).tobytes() != x.tobytes() and (x == 1).all()
