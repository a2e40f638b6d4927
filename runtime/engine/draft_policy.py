"""Whether a draft model's work pays. Costs are in rows of the main model's step."""

from aotpack.runtime.package import Package

STEP_IN_ROWS = 12  # a step's fixed cost: this on a CPU, and more elsewhere
MAX_DRAFTING_REQUESTS = 4  # with more, a CPU's step is bound by arithmetic, which drafts add to
_SAVING = 0.3  # the share of a token's cost that drafts usually save
_SMALL_MODEL_OVERHEAD = 0.03  # a small model's step takes longer than its bytes alone would
_SHORT_ANSWER = 32  # tokens


def relative_cost(draft: Package, main: Package) -> float:
    """Of the draft model's step, where the main model's is 1."""
    return draft.size / main.size + _SMALL_MODEL_OVERHEAD


class DraftPolicy:
    """The prices for one of the `requests` that share a step."""

    def __init__(self, requests: int, relative_cost: float) -> None:
        self._relative_cost = relative_cost
        self._token_cost = (STEP_IN_ROWS + requests) / requests
        self._token_value = self._token_cost * (1 - _SAVING)

    def is_worth_checking(self, chance: float) -> bool:
        """A token that has been drafted costs only its row."""
        return chance * self._token_value > 1

    def is_worth_drafting(self, chance: float) -> bool:
        return chance * self._token_value > 1 + self._relative_cost * self._token_cost

    def is_worth_catching_up(self, behind: int, answered: int, room: int) -> bool:
        """An answer is taken to go on for about as long again as it has so far."""
        tokens_left = min(room, answered + _SHORT_ANSWER)
        return tokens_left * self._token_cost * _SAVING > behind * self._relative_cost
