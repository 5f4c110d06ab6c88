"""The constraint that a request asks for, and the check that it can be met."""

from warmslot.api.fields import GenerationFields
from warmslot.jobs import Grammar
from warmslot.settings import Settings
from warmslot.text.tokenizer import Tokenizer


class Constraints:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self._settings = settings
        self._tokenizer = tokenizer

    def rule(self, fields: GenerationFields) -> str | None:
        """The right side of a Lark rule for the request's constraint, else for the flags'."""
        return None

    async def check(self, grammar: Grammar) -> None:
        """Raises InvalidRequestError unless a job can run under the grammar."""
