"""Drafts by copying what followed the longest earlier occurrence of a sequence's last tokens."""

from collections.abc import Sequence

from warmslot.speculative.hit_rates import HitRate

MIN_MATCH_TOKENS = 2
SURE_MATCH_TOKENS = 32
"""A longer match predicts no better, so none is sought."""

_FIRST_RATES = {1: 0.15, 2: 0.25, 3: 0.4, 4: 0.5, 6: 0.65, 9: 0.8, 16: 0.9, SURE_MATCH_TOKENS: 0.96}
"""How often a match of at least so many tokens goes on, until a sequence has shown its own rates."""


class NgramDrafter:
    """Drafts for one sequence. It scores its guess at every token, drafted or not, and so learns when to draft.

    Tokens are kept as the characters of a string, which `rfind` searches with no index to build or to hold. A token
    that continues the match needs no search, and any other needs one pass backwards.
    """

    def __init__(self, tokens: Sequence[int], min_match_tokens: int | None = None) -> None:
        self._min_match_tokens = min_match_tokens or MIN_MATCH_TOKENS
        self._max_match_tokens = max(SURE_MATCH_TOKENS, self._min_match_tokens)
        rates = {length: HitRate(rate) for length, rate in _FIRST_RATES.items()}
        self._rates = [rates[1]]  # by the length of a match
        for length in range(1, SURE_MATCH_TOKENS + 1):
            self._rates.append(rates.get(length, self._rates[-1]))
        self._text = "".join(map(chr, tokens))
        self._match_tokens, self._source = self._search(len(self._text))  # the guess lies at the source

    def follow(self, tokens: Sequence[int]) -> None:
        """Takes the sequence's tokens, which may only grow from one call to the next."""
        start = len(self._text)
        self._text += "".join(map(chr, tokens[start:]))
        text = self._text
        for position in range(start, len(text)):
            if self._match_tokens:
                self._rate(self._match_tokens).observe(is_hit := text[position] == text[self._source])
                if is_hit:
                    self._match_tokens, self._source = self._match_tokens + 1, self._source + 1
                    continue
            self._match_tokens, self._source = self._search(position + 1)

    def chances(self, count: int) -> list[float]:
        """Returns the chance that each draft token is right if those before it are, or nothing without a match."""
        if not (length := self._match_tokens):
            return []
        chances = [rate.value for rate in self._rates[length : length + count]]
        return chances + [self._rates[-1].value] * (count - len(chances))

    def draft(self, count: int) -> list[int]:
        """Copies what followed the match. A copy that reaches the sequence's end goes on with itself."""
        copied = self._text[self._source : self._source + count]
        return list(map(ord, (copied * -(-count // len(copied)))[:count]))

    def _rate(self, match_tokens: int) -> HitRate:
        return self._rates[min(match_tokens, SURE_MATCH_TOKENS)]

    def _search(self, end: int) -> tuple[int, int]:
        """Returns the length and the end of the longest, and then latest, match for the tokens before `end`."""
        text, best = self._text, (0, end)
        length, limit = self._min_match_tokens, end - 1
        while length <= min(limit, self._max_match_tokens):
            if (start := text.rfind(text[end - length : end], 0, limit)) < 0:
                break
            limit = start + length
            while length < min(limit, self._max_match_tokens) and text[limit - length - 1] == text[end - length - 1]:
                length += 1
            best, length, limit = (length, limit), length + 1, limit - 1
        return best
