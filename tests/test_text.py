import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geowatch.text import compact, counted, duration, printable
from geowatch.textfile import read_text


@given(st.text(st.characters()) | st.binary(), st.none() | st.integers(1, 30))
def test_every_control_character_is_escaped(text, limit):
    shown = printable(text, limit)
    assert not {unicodedata.category(letter) for letter in shown} & {"Cc", "Cs", "Zl", "Zp"}
    assert limit is None or len(shown) <= limit


def test_escapes_are_spelled_out_and_the_rest_is_kept():
    assert printable("Zürich\x1b[2J [/x]\n\u202e") == r"Zürich\x1b[2J [/x]\n\u202e"
    assert printable(b"a\xff\nb", newlines=True) == "a\\xff\nb"
    assert printable("x" * 100, 5) == "xxxx…"


@pytest.mark.parametrize(
    ("number", "shown"),
    [
        (0, "0"),
        (0.42, "0.4"),
        (12.6, "13"),
        (999, "999"),
        (999.6, "1.0k"),
        (12_345, "12.3k"),
        (999_999, "1.0M"),
    ],
)
def test_compact_numbers(number, shown):
    assert compact(number) == shown


def test_durations_and_counts():
    assert [duration(s) for s in (45, 360, 9000, 259_200)] == ["45 s", "6 min", "2.5 h", "3.0 d"]
    assert (counted(1, "cell"), counted(2000, "entry", "entries")) == ("1 cell", "2,000 entries")


@pytest.mark.parametrize("secret", ["+/v8abcd", "a\0b\0", "pässwörd"])
def test_a_file_without_a_byte_order_mark_is_always_utf8(tmp_path, secret):
    (tmp_path / "secret").write_bytes(secret.encode())
    assert read_text(tmp_path / "secret", 100) == secret
