"""The hashes that travel with a prompt are those that any tier would compute from its tokens."""

import pytest

from warmslot.cache.hashes import HashedTokens, chain


@pytest.mark.parametrize("tokens", [0, 63, 64, 200])
@pytest.mark.parametrize("first_page", [0, 1, 4])
def test_page_keys_are_the_chain_of_the_full_pages(tokens, first_page):
    prompt = HashedTokens(b"n" * 32).extended(range(tokens))
    assert prompt.page_keys(first_page) == list(chain(prompt.namespace, prompt.packed))[first_page : tokens // 64]
