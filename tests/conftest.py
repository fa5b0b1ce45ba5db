import os
import uuid

import boto3
import pymongo
import pytest
from support import mongo, postgres, servers
from support.database import Database
from support.function import Function
from support.kafka import Cluster
from support.program import Program
from support.queue import Queue
from support.readers import Remote

from harness.proxy import Proxy
from harness.servers import SEALED

os.environ.update(SEALED)


@pytest.fixture
def alluvium(tmp_path):
    program = Program(tmp_path)
    yield program
    program.stop_all()


@pytest.fixture
def table(tmp_path):
    return tmp_path / "table"


@pytest.fixture(scope="session")
def minio_port(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture(scope="session")
def s3_client(minio_port):
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{minio_port}", region_name="us-east-1")


@pytest.fixture
def s3(alluvium, minio_port, s3_client):
    """The proxy through which the program reaches S3."""
    with Proxy(minio_port) as proxy:
        alluvium.env["AWS_ENDPOINT_URL_S3"] = proxy.url
        yield proxy


@pytest.fixture
def remote(s3, minio_port):
    """A table on S3. Readers reach it without the proxy."""
    return Remote(f"s3://lake/{uuid.uuid4().hex}", {**SEALED, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{minio_port}"})


@pytest.fixture(scope="session")
def ministack_port(tmp_path_factory):
    with servers.ministack(tmp_path_factory.mktemp("ministack")) as port:
        yield port


@pytest.fixture
def sqs(alluvium, ministack_port):
    """The proxy through which the program reaches SQS."""
    with Proxy(ministack_port) as proxy:
        alluvium.env["AWS_ENDPOINT_URL_SQS"] = proxy.url
        proxy.client = boto3.client("sqs", endpoint_url=f"http://127.0.0.1:{ministack_port}", region_name="us-east-1")
        yield proxy


@pytest.fixture
def queue(sqs):
    return Queue(sqs.client)


@pytest.fixture
def function(alluvium):
    """Starts instances of the Lambda function, with the given variables."""
    started = []

    def start(**variables):
        started.append(Function(alluvium, **variables))
        return started[-1]

    yield start
    for instance in started:
        instance.stop()


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def postgres_server():
    with postgres.own_server() as server:
        yield server


@pytest.fixture
def db(postgres_server, alluvium):
    database = Database(postgres_server, alluvium)
    yield database
    database.drop()


@pytest.fixture(scope="session")
def mongo_hosts(tmp_path_factory):
    with mongo.server(tmp_path_factory.mktemp("mongo")) as hosts:
        yield hosts


@pytest.fixture
def shop(mongo_hosts, alluvium):
    """A MongoDB database of the test's own, and its mirror."""
    with pymongo.MongoClient(mongo_hosts) as client:
        mirrored = mongo.Mirrored(client, mongo_hosts, alluvium)
        yield mirrored
        alluvium.stop_all()
        client.drop_database(mirrored.name)
