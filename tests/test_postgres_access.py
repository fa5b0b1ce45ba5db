"""Logging in, TLS, and the settings and rights that `--check` asks for."""

import re
import socket
import struct
import subprocess
import threading
from ssl import PROTOCOL_TLS_SERVER, SSLContext
from urllib.parse import parse_qs, urlsplit

import pytest
from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from support import postgres
from support.database import Database

from harness.servers import KEYS, free_port

PASSWORD = "s3cr3t/@:x"
QUOTED = "s3cr3t%2F%40:x"
TABLE = ["create table t (id int primary key)", "insert into t values (1)"]


def certify(run, folder, name, *more):
    key = ["-newkey", "rsa:2048", "-nodes", "-keyout", folder / f"{name}.key"]
    run("openssl", "req", "-x509", *key, "-out", folder / f"{name}.crt", "-subj", f"/CN={name}", *more)


@pytest.fixture(scope="module")
def secure():
    """A server on which `app` needs SCRAM under TLS."""
    with postgres.own_server() as server:
        for name in ("ca", "other"):
            certify(server.as_owner, server.folder, name)
        signed = ["-CA", server.folder / "ca.crt", "-CAkey", server.folder / "ca.key"]
        extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
        certify(server.as_owner, server.data, "server", *signed, *extensions)
        rules = "host all postgres all trust\nhostssl all app all scram-sha-256\n"
        (server.data / "pg_hba.conf").write_text(rules)
        server.stop()
        server.settings["ssl"] = "on"
        server.start()
        with server.connect() as connection:
            connection.execute(f"create role app superuser login password '{PASSWORD}'")
        yield server


@pytest.fixture
def guarded(secure, alluvium):
    database = Database(secure, alluvium)
    database(*TABLE)
    yield database
    database.drop()


def test_tls_and_scram_are_spoken_and_the_password_is_kept_nowhere(guarded, alluvium, tmp_path):
    server, logs = guarded.server, []
    url = server.url(guarded.name, "app")
    verified = f"?sslmode=verify-full&sslrootcert={server.folder}/ca.crt&channel_binding=require"
    (tmp_path / "passwords").write_text(f"127.0.0.1:{server.port}:*:app:{PASSWORD.replace(':', chr(92) + ':')}\n")
    for number, (address, env) in enumerate(
        [
            (server.url(guarded.name, f"app:{QUOTED}") + verified, {}),
            (url, {"PGPASSWORD": PASSWORD}),
            (url + "?sslmode=require", {"PGPASSFILE": "passwords"}),
            (
                f"postgresql:///{guarded.name}",
                {"PGHOST": "127.0.0.1", "PGPORT": str(server.port), "PGUSER": "postgres"},
            ),
        ]
    ):
        guarded(f"insert into t values ({number + 2})")
        logs.append(guarded.drain("--metadata", url=address, env=env)["log"])
        assert guarded.differences("t", lambda table: [{"id": row["id"]} for row in alluvium.show(table)]) == ([], [])
    stored = [path.read_bytes() for path in guarded.lake.rglob("*") if path.is_file()]
    assert logs == [""] * 4 and not any(b"s3cr3t" in data for data in stored)


@pytest.mark.parametrize(
    ("user", "rest", "words"),
    [
        ("app:s3cr3t-wrong", "{db}", "password authentication failed"),
        ("app", "{db}", "asks for a password"),
        (f"app:{QUOTED}", "{db}?sslmode=disable", "pg_hba.conf"),
        (f"app:{QUOTED}", "{db}?sslmode=verify-ca&sslrootcert={folder}/other.crt", "TLS with PostgreSQL failed"),
        (f"app:{QUOTED}", "{db}?sslmode=verify-full&sslrootcert={folder}/ca.crt&host=wrong&hostaddr=127.0.0.1", "TLS"),
        (f"app:{QUOTED}", "{db}?sslmode=verify-ca&sslrootcert={folder}/none.crt", "cannot read the certificates"),
        (f"app:{QUOTED}", "nowhere", "does not exist; check the name"),
        (f"app:{QUOTED}", "{db}?port=9", "cannot reach PostgreSQL"),
    ],
)
def test_a_login_that_fails_gets_one_clear_message(guarded, user, rest, words):
    url = guarded.server.url(rest.format(db=guarded.name, folder=guarded.server.folder), user)
    log = guarded.drain(url=url, code=1)["log"]
    assert words in log and len(log.splitlines()) == 1 and "s3cr3t" not in log, log


def test_a_check_names_each_missing_right_with_its_cure(db, alluvium):
    user = db.name
    db(*TABLE, f"create role {user} login", "alter table t enable row level security")
    url, seen = db.server.url(db.name, user), []
    while log := subprocess.run(
        **alluvium.command("ingest", url, db.path, "--check"), capture_output=True, text=True
    ).stderr:
        cures = re.findall(r"run: (.*)", log)
        assert cures and not set(cures) <= set(seen), log
        seen += cures
        db(*cures)
    assert {cure.split()[0] for cure in seen} == {"ALTER", "GRANT"} and any("REPLICATION" in cure for cure in seen)
    db.drain(url=url)
    db.assert_mirrored("t")


def test_a_check_names_the_settings_for_a_server_and_for_rds(alluvium):
    with postgres.own_server(wal_level="replica", max_replication_slots="1") as server:
        db = Database(server, alluvium)
        log = alluvium.run("ingest", db.url, db.path, "--check", code=1).stderr
        assert "ALTER SYSTEM SET wal_level = logical" in log and "ALTER SYSTEM SET max_replication_slots" in log
        db("create role rds_replication", "create role app login")
        log = alluvium.run("ingest", server.url(db.name, "app"), db.path, "--check", code=1).stderr
        assert "rds.logical_replication to 1 in its parameter group" in log and 'GRANT rds_replication TO "app"' in log


def test_an_iam_token_is_signed_as_boto_signs_it_and_sent_under_tls(alluvium, tmp_path):
    certify(lambda *command: subprocess.run(command, check=True), tmp_path, "rds")
    context, port, tokens = SSLContext(PROTOCOL_TLS_SERVER), free_port(), []
    context.load_cert_chain(tmp_path / "rds.crt", tmp_path / "rds.key")

    def answer(listener):
        plain = listener.accept()[0]
        plain.recv(8)
        plain.sendall(b"S")
        with context.wrap_socket(plain, server_side=True) as client:
            client.recv(4096)
            client.sendall(b"R" + struct.pack("!ii", 8, 3))
            tokens.append(client.recv(8192)[5:-1].decode())

    with socket.create_server(("127.0.0.1", port)) as listener:
        server = threading.Thread(target=answer, args=[listener])
        server.start()
        log = alluvium.run("ingest", f"postgres://app@127.0.0.1:{port}/shop?auth=iam", "t", "--check", code=1).stderr
        server.join()
    sent = {name: values[0] for name, values in parse_qs(urlsplit(f"//{tokens[0]}").query).items()}
    request = AWSRequest("GET", f"https://127.0.0.1:{port}/?Action=connect&DBUser=app")
    request.context["timestamp"] = sent["X-Amz-Date"]
    credentials = Credentials(KEYS["AWS_ACCESS_KEY_ID"], KEYS["AWS_SECRET_ACCESS_KEY"])
    signer = SigV4QueryAuth(credentials, "rds-db", KEYS["AWS_REGION"], expires=900)
    signer._modify_request_before_signing(request)
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    assert tokens[0].startswith(f"127.0.0.1:{port}/?") and sent["X-Amz-Signature"] == signature and signature not in log
