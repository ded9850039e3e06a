"""A real PostgreSQL on this machine's loopback, with passwords and TLS."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg

from support.waiting import wait_until

PASSWORD = "correct-horse-battery"
NOBODY = 65534
ACCESS = "local all all trust\nhostssl all all 127.0.0.1/32 scram-sha-256\n"


class Postgres:
    def __init__(self, folder):
        programs = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"))
        if not programs:
            from support.requirements import unavailable  # late: the benchmarks have no pytest

            unavailable("Debian's package postgresql")
        self._programs, self.folder, self._server = programs[-1].parent, Path(folder), None
        # The server refuses to run as root.
        self._options = {"cwd": folder, "user": NOBODY if os.geteuid() == 0 else None}
        if os.geteuid() == 0:
            os.chown(folder, NOBODY, NOBODY)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._run(self._programs / "initdb", "-NU", "postgres", "-E", "UTF8", "--no-locale", "data")
        self._run(
            "openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-subj", "/CN=127.0.0.1",
            "-pkeyopt", "ec_paramgen_curve:prime256v1",
            "-keyout", "data/server.key", "-out", "data/server.crt",
        )  # fmt: skip
        (self.folder / "data/pg_hba.conf").write_text(ACCESS)
        self.database = "postgres"

    def start(self, **settings):
        settings |= {"listen_addresses": "127.0.0.1", "ssl": "on", "port": self.port}
        options = [f"--{name}={value}" for name, value in settings.items()]
        with open(self.folder / "log", "ab") as log:
            command = [self._programs / "postgres", "-D", "data", "-k", self.folder, *options]
            self._server = subprocess.Popen(command, stderr=log, **self._options)
        ready = [self._programs / "pg_isready", "-qh", self.folder, "-p", str(self.port)]

        def is_ready():
            assert self._server.poll() is None, (self.folder / "log").read_text()
            return not subprocess.run([*ready, "-U", "postgres"]).returncode

        wait_until(is_ready, "PostgreSQL to start")

    def stop(self):
        """As in a crash, with no checkpoint."""
        if self._server:
            self._server.send_signal(signal.SIGQUIT)
            self._server.wait()

    def new_database(self, name):
        self.sql(f"CREATE DATABASE {name}")
        self.database = name

    def connect(self):
        """As the superuser."""
        return psycopg.connect(self.admin_url, autocommit=True)

    def sql(self, statement, *values):
        with self.connect() as database:
            done = database.execute(statement, values or None)
            return done.fetchall() if done.description is not None else None

    @property
    def admin_url(self):
        return f"postgresql://postgres@/{self.database}?host={self.folder}&port={self.port}"

    def url(self, role, *groups, address=None):
        """That of a role in those groups, which is made if need be."""
        for group in groups:
            with contextlib.suppress(psycopg.errors.DuplicateObject):
                self.sql(f'CREATE ROLE "{group}"')
        with contextlib.suppress(psycopg.errors.DuplicateObject):
            self.sql(f"""CREATE ROLE "{role}" LOGIN PASSWORD '{PASSWORD}'""")
        for group in groups:
            self.sql(f'GRANT "{group}" TO "{role}"')
        address = address or f"127.0.0.1:{self.port}"
        return f"postgresql://{role}:{PASSWORD}@{address}/{self.database}"

    def _run(self, *command):
        subprocess.run(command, check=True, capture_output=True, **self._options)


@contextlib.contextmanager
def running_postgres(**settings):
    folder = tempfile.mkdtemp(prefix="rankwatch-pg-")
    server = Postgres(folder)
    try:
        server.start(**settings)
        yield server
    finally:
        server.stop()
        shutil.rmtree(folder)
