"""Say how much a model is to think, in the words that its template knows."""

from collections.abc import Collection, Mapping
from typing import Any

from whimbrel.prompts.probes import Probes

_RANKS = {"none": 0, "no_think": 0, "minimal": 1, "low": 2, "medium": 3, "high": 4, "xhigh": 5, "max": 6}
_USUAL = ("low", "medium", "high")  # a template that prints any word it is given was trained on these
_SWITCHES = ("thinking", "reasoning")  # other names for enable_thinking


def fit_effort(
    variables: Mapping[str, Any], probes: Probes, names: Collection[str], literals: Collection[str]
) -> dict[str, Any]:
    """`names` are the variables that the template reads, and `literals` its strings. A caller's own come first."""
    fitted = dict(variables)
    effort, is_on = variables.get("reasoning_effort"), variables.get("enable_thinking")
    if isinstance(effort, str) and effort in _RANKS:
        known = [each for each in _RANKS if each in _USUAL or each in literals]
        if "reasoning_effort" in names and (taken := [each for each in known if probes.takes_effort(each)]):
            fitted["reasoning_effort"] = _nearest(effort, taken)
        elif "reasoning_strength" in names:
            fitted.setdefault("reasoning_strength", _nearest(effort, known))
    if isinstance(is_on, bool) and "enable_thinking" not in names:
        for switch in _SWITCHES:
            if switch in names and probes.heeds(switch):
                fitted.setdefault(switch, is_on)
        if not is_on and "thinking_budget" in names:
            fitted.setdefault("thinking_budget", 0)
    return fitted


def _nearest(effort: str, taken: list[str]) -> str:
    """Of two as near, the higher. Some thinking never becomes none."""
    rank = _RANKS[effort]
    fitting = [each for each in taken if _RANKS[each] or not rank] or taken
    return min(fitting, key=lambda each: (abs(_RANKS[each] - rank), -_RANKS[each], each != effort))
