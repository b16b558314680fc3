"""Where a server may open its port. No socket is made here."""

import socket
from unittest.mock import Mock

import pytest

import zyxc
from zyxc.server.http.listening import listen


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "zyxc.invalid"])
def test_without_tokens_no_socket_is_opened_beyond_loopback(host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", create_server := Mock())
    with pytest.raises(zyxc.Error, match="--token-file"):
        listen(host, 0, has_tokens=False)
    create_server.assert_not_called()
    assert listen(host, 0, has_tokens=True) is create_server.return_value
