"""Decide from measured times and hits how far a model's guesses pay. It reads no clock: it is told the seconds."""

import math
from collections import defaultdict, deque
from statistics import median

# Where guessing does not pay, this share of the time goes on finding out whether it has begun to.
_PROBING_SHARE = 0.008
# In plain steps. Credit starts full, and is what a run of wrong guesses may lose.
_MAX_CREDIT_STEPS = 4
_FIRST_SAVINGS_STEPS = 8
_MAX_SAVINGS_STEPS = 256
# Steps get slower as answers grow, so their times are measured anew this often.
_REMEASURE_STEPS = 256
# Gains are counted against a plain step, which a busy moment may have slowed. So one is timed again, soon at first.
_MIN_ROWS_WITHOUT_PLAIN, _MAX_ROWS_WITHOUT_PLAIN = 16, 256
_MISJUDGED_SHARE = 0.8
_NUM_TIMES_KEPT = 5
_NUM_TIMES_TRUSTED = 2  # one may have met a hiccup
_NUM_BINS = 8  # of a guess's probability under the model that made it
_FADING = 0.96
_PRIOR_WEIGHT = 2.0


class _Ratio:
    """Of two sums whose older terms fade."""

    def __init__(self, above: float, below: float) -> None:
        self._above, self._below = above, below

    def add(self, above: float, below: float = 1.0) -> None:
        self._above = _FADING * self._above + above
        self._below = _FADING * self._below + below

    @property
    def value(self) -> float:
        return self._above / self._below


class Pacer:
    """Guessing is paid for from a credit, which its gains and the share for probing fill. It stops when that is spent.

    What overflows is saved, to let the guessing model catch up with a prompt.
    """

    def __init__(self) -> None:
        self._credit_seconds = 0.0
        self._saved_seconds = 0.0
        self._has_first_credit = False
        self._num_steps = 0
        self._rows_between_plain = self._rows_until_plain = _MIN_ROWS_WITHOUT_PLAIN
        self._step_seconds: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_NUM_TIMES_KEPT))  # by rows
        self._pass_seconds: deque[float] = deque(maxlen=_NUM_TIMES_KEPT)
        self._catch_up_seconds: _Ratio | None = None  # a token
        self._speed_up = _Ratio(_PRIOR_WEIGHT, _PRIOR_WEIGHT)
        self._hit_rate = _Ratio(0.7 * _PRIOR_WEIGHT, _PRIOR_WEIGHT)
        # For sampled answers, and for greedy ones. Until it has been seen to be otherwise, a model knows its odds.
        middles = [(index + 0.5) / _NUM_BINS for index in range(_NUM_BINS)]
        self._hit_rates = [[_Ratio(each * _PRIOR_WEIGHT, _PRIOR_WEIGHT) for each in middles] for _ in range(2)]

    # What to do

    def may_guess(self, num_sequences: int, num_unread_tokens: int) -> bool:
        """`num_unread_tokens` are those that the guessing model must first catch up with."""
        is_timed = len(self._step_seconds[num_sequences]) >= _NUM_TIMES_TRUSTED
        if not is_timed or self._rows_until_plain <= 0:
            return False
        catch_up_seconds = num_unread_tokens * self._catch_up_seconds.value if self._catch_up_seconds else 0.0
        return (
            self._has_first_credit
            and self._credit_seconds > 0
            and self._credit_seconds + self._saved_seconds > catch_up_seconds
        )

    def chance(self, probability: float, is_greedy: bool) -> float:
        """That a guess is right, if those before it are."""
        return self._hit_rate_of(probability, is_greedy).value

    def is_worth_a_row(self, chance: float, num_rows: int, num_sequences: int) -> bool:
        """For a guess that has been made, in a step that has `num_rows` without it."""
        return chance * self._token_seconds(num_sequences) > self._row_seconds(num_rows)

    def is_worth_a_pass(self, chances: list[float], num_rows: int, num_sequences: int) -> bool:
        """For one more guess after each of these drafts, which are wholly right by these chances."""
        token_seconds, row_seconds = self._token_seconds(num_sequences), self._row_seconds(num_rows)
        gains = [max(chance * self._hit_rate.value * token_seconds - row_seconds, 0.0) for chance in chances]
        return sum(gains) > median(self._pass_seconds or [0.0])

    # What came of it

    def note_guess(self, probability: float, is_greedy: bool, is_right: bool) -> None:
        self._hit_rate.add(is_right)
        self._hit_rate_of(probability, is_greedy).add(is_right)

    def note_pass(self, seconds: float) -> None:
        self._pass_seconds.append(seconds)

    def note_catch_up(self, seconds: float, num_tokens: int) -> None:
        if self._has_first_credit:  # or else it is the warm-up
            self._credit_seconds -= max(seconds - self._saved_seconds, 0.0)
            self._saved_seconds = max(self._saved_seconds - seconds, 0.0)
        if self._catch_up_seconds:
            self._catch_up_seconds.add(seconds, num_tokens)
        else:
            self._catch_up_seconds = _Ratio(seconds, num_tokens)

    def note_other_step(self, seconds: float) -> None:
        """One with a prompt in it."""
        self._saved_seconds += _PROBING_SHARE * seconds

    def note_step(self, seconds: float, num_rows: int, num_sequences: int) -> None:
        """Of a step that only decodes, without the time that guessing took."""
        self._num_steps += 1
        if num_rows == num_sequences:
            self._note_plain_step(seconds, num_sequences)
        else:
            self._rows_until_plain -= num_rows
        if self._num_steps % _REMEASURE_STEPS == 0:
            self._step_seconds.clear()
        self._step_seconds[num_rows].append(seconds)
        plain = self._plain_seconds(num_sequences)
        if not self._has_first_credit and len(self._step_seconds[num_sequences]) == _NUM_TIMES_KEPT:
            self._has_first_credit = True
            self._earn((_MAX_CREDIT_STEPS + _FIRST_SAVINGS_STEPS) * plain, plain)
        elif plain:
            self._earn(_PROBING_SHARE * plain, plain)

    def note_gain(self, guessing_seconds: float, num_rows: int, num_tokens: int, num_sequences: int) -> None:
        """Of a step for which the model guessed, after `note_step`."""
        if not (plain := self._plain_seconds(num_sequences)):
            return
        spent, worth = self._seconds_for(num_rows) + guessing_seconds, plain * num_tokens / num_sequences
        self._speed_up.add(worth / plain, spent / plain)
        self._earn(worth - spent, plain)
        if self._credit_seconds <= 0:
            # Savings bridge bad luck. But what was saved on other text is not to be lost on this.
            saved, self._saved_seconds = self._saved_seconds, 0.0
            self._earn(saved if self._speed_up.value > 1 else 0.0, plain)

    def _note_plain_step(self, seconds: float, num_sequences: int) -> None:
        if self._rows_until_plain <= 0:
            self._rows_between_plain = min(2 * self._rows_between_plain, _MAX_ROWS_WITHOUT_PLAIN)
        self._rows_until_plain = self._rows_between_plain
        if self._has_first_credit and seconds < _MISJUDGED_SHARE * self._plain_seconds(num_sequences):
            self._saved_seconds = min(self._saved_seconds, _FIRST_SAVINGS_STEPS * seconds)
            self._credit_seconds = min(self._credit_seconds, _MAX_CREDIT_STEPS * seconds)
            self._speed_up = _Ratio(_PRIOR_WEIGHT, _PRIOR_WEIGHT)

    def _earn(self, seconds: float, plain_seconds: float) -> None:
        self._credit_seconds += seconds
        overflow = max(self._credit_seconds - _MAX_CREDIT_STEPS * plain_seconds, 0.0)
        self._credit_seconds -= overflow
        self._saved_seconds = min(self._saved_seconds + overflow, _MAX_SAVINGS_STEPS * plain_seconds)

    def _hit_rate_of(self, probability: float, is_greedy: bool) -> _Ratio:
        return self._hit_rates[is_greedy][min(int(probability * _NUM_BINS), _NUM_BINS - 1)]

    def _plain_seconds(self, num_sequences: int) -> float:
        return self._seconds_for(num_sequences) if self._step_seconds[num_sequences] else 0.0

    def _token_seconds(self, num_sequences: int) -> float:
        """What one more token saves: the time that a token takes as things are going."""
        return self._plain_seconds(num_sequences) / num_sequences / max(self._speed_up.value, 1.0)

    def _row_seconds(self, num_rows: int) -> float:
        """What one more row costs. New sizes are tried one after the other, in the hope that it is nothing."""
        if len(self._step_seconds[num_rows + 1]) < _NUM_TIMES_TRUSTED:
            return 0.0 if len(self._step_seconds[num_rows]) >= _NUM_TIMES_TRUSTED else math.inf
        return max(self._seconds_for(num_rows + 1) - self._seconds_for(num_rows), 0.0)

    def _seconds_for(self, num_rows: int) -> float:
        """Noise only adds, and more rows are never faster. So the least time of this size or a larger one counts."""
        return min(
            (min(times) for rows, times in self._step_seconds.items() if times and rows >= num_rows), default=0.0
        )
