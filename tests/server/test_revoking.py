"""A real `zyxc serve` whose token file changes under it."""

import re
import signal
import threading
from types import SimpleNamespace

import httpx
import pytest
from service_harness import PATIENCE_SECONDS, Shell, wait_until


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("revoking"))
    process = shell.start("serve", "--port", 0, "--token-file", shell.write("ada\n", "tokens"))
    log = []
    try:
        url = re.search(r"http://[\d.:]+", process.stderr.readline())[0]
        threading.Thread(target=log.extend, args=(process.stderr,), daemon=True).start()
        with httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False) as http:
            yield SimpleNamespace(process=process, http=http, file=shell.folder / "tokens", log=log)
    finally:
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 0


@pytest.fixture
def server(running):
    running.file.unlink(missing_ok=True)
    running.file.write_text("ada\nbob\n")
    assert statuses(running, "ada", "bob") == [200, 200]
    return running


def statuses(server, *tokens):
    headers = ({"Authorization": f"Bearer {token}"} if token else {} for token in tokens)
    return [server.http.get("/v1/stats", headers=each).status_code for each in headers]


def in_place(file, text):
    file.write_text(text)


def by_rename(file, text):
    file.with_name("new").write_text(text)
    file.with_name("new").replace(file)


def by_link(file, text):
    """As Kubernetes updates a secret."""
    target = file.with_name(text.encode().hex())
    target.write_text(text)
    file.with_name("link").symlink_to(target)
    file.with_name("link").replace(file)


@pytest.mark.parametrize("save", [in_place, by_rename, by_link])
def test_each_change_holds_from_the_next_request_on(server, save):
    for gone, new in (("bob", "eve"), ("eve", "joe")):
        save(server.file, f"ada\n{new}\n")
        assert statuses(server, "ada", gone, new) == [200, 401, 200]
    save(server.file, "ada read\n")
    assert server.http.put("/v1/plans/0/pin", headers={"Authorization": "Bearer ada"}).status_code == 403


def test_a_malformed_file_revokes_but_grants_nothing_and_is_logged(server):
    server.file.write_text("<<<<<<< HEAD\nada\n=======\neve\n")
    assert statuses(server, "ada", "bob", "eve", "=======", None) == [200, 401, 401, 401, 401]
    wait_until(lambda: any('"error"' in line and "tokens, line 1" in line for line in server.log))


def test_a_file_that_stays_empty_or_missing_admits_nobody(server):
    server.file.write_text("")
    assert statuses(server, "ada", None) == [401, 401]
    server.file.unlink()
    assert statuses(server, "ada", None) == [503, 503]
    assert server.http.get("/healthz").status_code == 503
    server.file.symlink_to("/dev/zero")
    assert statuses(server, "ada") == [503]


@pytest.mark.parametrize("begin", [lambda file: file.unlink(), lambda file: file.write_text("")])
def test_a_request_in_the_middle_of_a_save_waits_for_its_end(server, begin):
    begin(server.file)
    saving = threading.Timer(0.1, server.file.write_text, ["ada\n"])
    saving.start()
    assert statuses(server, "ada", "bob") == [200, 401]
    saving.join()


def test_sighup_does_not_end_the_server(server):
    server.process.send_signal(signal.SIGHUP)
    assert statuses(server, "ada") == [200] and server.process.poll() is None
