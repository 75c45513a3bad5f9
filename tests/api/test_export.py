import stat
from datetime import UTC, datetime

import pytest

from geowatch.api.export import new_file, unused_path
from geowatch.errors import BadInput


def test_a_file_or_a_link_is_never_replaced_without_overwrite(tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    for name in ("file", "link"):
        with pytest.raises(BadInput, match="exists already"), new_file(tmp_path / name):
            pass
    assert (tmp_path / "file").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "link"]


def test_a_replacement_happens_whole_or_not_at_all_and_is_private(tmp_path):
    path = tmp_path / "letters"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), new_file(path, overwrite=True) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]
    with new_file(path, private=True, overwrite=True) as file:
        file.write(b"new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(BadInput, match=r"Cannot write .*absent"), new_file(tmp_path / "absent" / "map"):
        pass
    with pytest.raises(BadInput, match="not an ordinary file"), new_file(tmp_path, overwrite=True):
        pass


def test_a_topic_cannot_change_the_directory(tmp_path):
    path = unused_path(tmp_path, "../-a b/$(c)", "map", ".html", datetime(2026, 3, 1, tzinfo=UTC))
    assert path == tmp_path / "_-a_b_c_-map-20260301-000000.html"
