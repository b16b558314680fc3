"""The token file, as people save it."""

import pytest

import zyxc
from zyxc.server.auth.tokens import Tokens

TEXT = "# The team, and José\n\nAda+1/x==\n  ci#7\tREAD  # nightly\n\t\n#retired\nAda+1/x==\nlast read"


def read(folder, data):
    (folder / "tokens").write_bytes(data)
    return Tokens(folder / "tokens")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_token_file_means_the_same_however_it_is_saved(tmp_path, encoding, newline):
    tokens = read(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    assert [tokens.right_of(token) for token in (b"Ada+1/x==", b"ci#7", b"last")] == ["write", "read", "read"]
    for other in (b"", b"#", b"#retired", b"retired", b"read", b"ci", b"ada+1/x==", b"last read"):
        assert tokens.right_of(other) is None


@pytest.mark.parametrize(
    "line",
    [
        "s3cret write",
        "read s3cret",
        "s3cret [read]",
        "s3cret,read",
        '"s3cret"',
        "s3creté",
        "read",
        "s3cret1 read",
    ],
)
def test_a_bad_line_is_named_but_not_shown(tmp_path, line):
    with pytest.raises(zyxc.Error, match="line 2") as caught:
        read(tmp_path, f"s3cret1\n{line}\n".encode())
    assert "s3cret" not in str(caught.value)


def test_a_file_that_is_absent_or_has_no_token_does_not_open_the_server(tmp_path):
    with pytest.raises(zyxc.Error, match="cannot read the token file"):
        Tokens(tmp_path / "absent")
    with pytest.raises(zyxc.Error, match="holds no token"):
        read(tmp_path, b"# nobody yet\n")
