import random

import pytest

from warmslot.text.detokenizer import IncrementalDetokenizer

FRAGMENTS = [
    b"a",
    b"b",
    b"ab",
    b" ",
    "é".encode(),
    "€".encode(),
    "😀".encode(),
    b"\xff",
    b"\x80",
    b"\xf0\x9f",
    b"\xed\xa0",
]


def released(pieces, stop_strings=()):
    stream = IncrementalDetokenizer(stop_strings)
    texts = []
    for index, piece in enumerate(pieces):
        texts.append(stream.feed(piece, last=index == len(pieces) - 1))
        if stream.stop_string:
            break
    return texts, stream.stop_string


def random_pieces(rng):
    data = b"".join(rng.choices(FRAGMENTS, k=rng.randrange(25)))
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(20)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@pytest.mark.parametrize(
    ("pieces", "stop_strings", "texts", "stop_string"),
    [
        ([b"\xf0\x9f", b"\x98", b"\x80!"], [], ["", "", "😀!"], None),
        ([b"a\xf0\x9f"], [], ["a\ufffd"], None),
        ([b"\xf0\x9f", b"b", b"\xff", b""], [], ["", "\ufffdb", "\ufffd", ""], None),
        ([b"x<", b"/s", b">y", b"z"], ["</s>"], ["x", "", ""], "</s>"),
        ([b"x<", b"/b", b"<"], ["</s>"], ["x", "</b", "<"], None),
        ([b"aa", b"a", b"b"], ["aab"], ["", "a", ""], "aab"),
        ([b"xabc"], ["b", "abc"], ["x"], "abc"),
        ([b"xa", b"b", b"c"], ["b", "abc"], ["x", "a"], "b"),
        ([b"x\xc3", b"\xa9y"], ["é"], ["x", ""], "é"),
        ([b"x.\xc3", b"\xa9"], ["."], ["x"], "."),
        ([b"a", b"b"], [""], ["a", "b"], None),
    ],
)
def test_what_each_piece_releases(pieces, stop_strings, texts, stop_string):
    assert released(pieces, stop_strings) == (texts, stop_string)


def test_any_split_adds_up_to_the_decoded_bytes():
    rng = random.Random(1)
    for _ in range(3000):
        pieces = random_pieces(rng)
        assert "".join(released(pieces)[0]) == b"".join(pieces).decode(errors="replace")


def test_stop_strings_cut_where_a_search_of_the_whole_text_would_and_hold_back_no_more_than_needed():
    rng = random.Random(2)
    stopped = 0
    for _ in range(3000):
        pieces = random_pieces(rng)
        stop_strings = ["".join(rng.choices("aab é😀\ufffd", k=rng.randint(1, 4))) for _ in range(rng.randint(1, 4))]
        texts, stop_string = released(pieces, stop_strings)
        seen = released(pieces)[0]
        for count in range(1, len(texts) + 1):
            whole, sent = "".join(seen[:count]), "".join(texts[:count])
            if starts := [whole.index(stop) for stop in stop_strings if stop in whole]:
                assert (count, sent) == (len(texts), whole[: min(starts)])
                assert whole.startswith(sent + stop_string)
                stopped += 1
            elif count == len(pieces):
                assert (sent, stop_string) == (whole, None)
            else:
                held = next(at for at in range(len(whole) + 1) if any(s.startswith(whole[at:]) for s in stop_strings))
                assert sent == whole[:held]
                assert count < len(texts)
    assert 500 < stopped < 2500
