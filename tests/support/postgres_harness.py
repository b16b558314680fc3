"""Runs a real PostgreSQL on loopback, in a temporary folder."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
from service_harness import PATIENCE_SECONDS, has_ended, wait_until

PASSWORD = "not-for-any-log"
SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    # A killed process loses nothing that the system has been handed, so a test need not wait for the disk.
    "fsync": "off",
    "shared_buffers": "16MB",
    "dynamic_shared_memory_type": "mmap",
}


def programs():
    """Debian keeps the server's programs off the PATH."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    assert found[-1], "these tests need PostgreSQL's server: install it, as .ci/run does"
    return Path(found[-1]).resolve().parent


class Cluster:
    def __enter__(self):
        # Not under pytest's folder, which only its owner may enter.
        self.folder = Path(tempfile.mkdtemp(prefix="zyxc-postgres-"))
        (self.folder / "password").write_text(PASSWORD)
        self.user = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self.user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        flags = ["--username=zyxc", "--pwfile=password", "--auth=password", "--no-sync", "--no-locale"]
        assert self._run("initdb", *flags, "--encoding=UTF8").wait(PATIENCE_SECONDS) == 0, self.log
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.start()
        return self

    def __exit__(self, *exception):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(PATIENCE_SECONDS)
        shutil.rmtree(self.folder)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def url(self, database="postgres"):
        return f"postgresql://zyxc:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{secrets.token_hex(6)}"
        execute(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def new_schema(self):
        """The URL of what looks like an empty database, and is far quicker to make and to delete."""
        name = f"test_{secrets.token_hex(6)}"
        execute(self.url(), f"CREATE SCHEMA {name}")
        return f"{self.url()}?options=-csearch_path%3D{name}"

    def start(self):
        flags = [f"--{name}={value}" for name, value in {**SETTINGS, "port": self.port}.items()]
        self.process = self._run("postgres", *flags)
        wait_until(self._answers)

    def kill(self):
        """SIGKILL for the server and every process of its own."""
        self.process.send_signal(signal.SIGSTOP)
        children = psutil.Process(self.process.pid).children()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.kill()
        self.process.wait()
        wait_until(lambda: all(has_ended(child.pid) for child in children))

    def _answers(self):
        assert self.process.poll() is None, self.log
        with suppress(psycopg.OperationalError):
            return execute(self.url(), "SELECT 1")

    def _run(self, program, *flags):
        with (self.folder / "log").open("a") as log:
            command = [programs() / program, "-D", "data", *flags]
            return subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, **self.user)


def execute(url, statement, *parameters):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else None


def silence(url, consumer):
    """Spares a test the wait until a fleet gives up on a worker or server."""
    execute(url, "UPDATE procrastinate_workers SET last_heartbeat = 'epoch' WHERE id = %s", consumer)
