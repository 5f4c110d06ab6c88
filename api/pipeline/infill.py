"""Builds the prompts that ask a code model for the text between a prefix and a suffix."""

from collections.abc import Sequence
from typing import cast

import msgspec

from warmslot.api.app_state import AppState
from warmslot.api.http.errors import ApiError
from warmslot.api.pipeline.prompts import Mixed
from warmslot.errors import InvalidRequestError

MAX_INFILL_CHARS = 2**22  # for all of a request's texts together

_SNIPPET_MARK = "\n\n--- snippet ---\n\n"  # llama-server's separator, for a model without a token for files


class ExtraFile(msgspec.Struct):
    text: str
    filename: str = "tmp"


class Infill:
    """The code is always text, even where it spells a control token."""

    def __init__(self, app: AppState, texts: Sequence[Mixed]) -> None:
        """`texts` are all that the prompt will be built from."""
        self._app, self._tokens = app, app.model.tokenizer.infill
        if missing := self._tokens.missing:
            raise ApiError(501, f"{app.names[0]} cannot infill: its vocabulary has no {' or '.join(missing)} token")
        parts = (part for text in texts for part in ([text] if isinstance(text, str) else text))
        if (chars := sum(len(part) if isinstance(part, str) else 1 for part in parts)) > MAX_INFILL_CHARS:
            raise InvalidRequestError(f"the texts to infill have {chars} characters; the limit is {MAX_INFILL_CHARS}")

    def whole(self, prefix: Mixed, suffix: Mixed) -> list[int]:
        return self._joined(self._encode(prefix, "prompt"), self._encode(suffix, "suffix"))

    def cut_to_fit(
        self, prefix: Mixed, suffix: Mixed, start: Mixed, extra: Sequence[ExtraFile], reply: int
    ) -> list[int]:
        """Returns the tokens of an infill prompt whose texts are cut to fit the context.

        As in llama-server, the code nearest the cursor gets one batch, and the other files what the context leaves.
        `start` is what has been typed of the middle, and `reply` the most tokens that may follow.
        """
        context, reply = self._app.context_tokens, max(reply, 0)
        room = min(self._app.settings.batch.batch_tokens, max(context // 2, context - reply - 8))
        before, typed = self._encode(prefix, "input_prefix"), self._encode(start, "prompt")
        after = self._encode(suffix, "input_suffix")[: max(0, room // 4 - 2 - len(typed))]
        tokens = self._joined(before[max(0, len(before) - 3 * (room // 4)) :] + typed, after)
        others = self._other_files(extra)
        return others[max(0, len(others) - max(0, context - room - max(2 * reply, 8))) :] + tokens

    def _joined(self, prefix: list[int], suffix: list[int]) -> list[int]:
        prefix_token, suffix_token, middle_token = cast(tuple[int, int, int], self._tokens[:3])
        first, second = [prefix_token, *prefix], [suffix_token, *suffix]
        if self._app.settings.defaults.infills_suffix_first:
            first, second = second, first
        return [*self._app.model.tokenizer.prefix, *first, *second, middle_token]

    def _other_files(self, extra: Sequence[ExtraFile]) -> list[int]:
        repository, file = self._tokens.repository, self._tokens.file
        tokens = [] if repository is None else [repository, *self._encode("myproject\n")]
        for each in extra:
            tokens += self._encode(_SNIPPET_MARK) if file is None else [file, *self._encode(f"{each.filename}\n")]
            tokens += self._encode(each.text)
        return tokens if file is None else [*tokens, file, *self._encode("filename\n")]

    def _encode(self, text: Mixed, field: str = "input_extra") -> list[int]:
        return self._app.encoder.mixed(text, field, add_special=False, parse_special=False)
