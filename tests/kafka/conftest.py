"""The broker: the one at STREAMGMM_TEST_BROKER, or else one of our own for the whole test run."""

import os

import pytest
from fork_server import QUICK_EXIT
from kafka.cluster import ClusterMetadata
from kafka_helpers import BRISK, CLIENTS, Cluster
from local_broker import LocalBroker, NoBrokerError

EXISTING = os.environ.get("STREAMGMM_TEST_BROKER")


@pytest.fixture(scope="session")
def own_broker(tmp_path_factory, fork_server):
    """Also for tests that crash the broker or need its TLS port. CI may not skip for want of it.

    The fork server is named so that it warms up while the broker starts.
    """
    try:
        with LocalBroker(tmp_path_factory.mktemp("broker")) as broker:
            yield broker
    except NoBrokerError as error:
        refuse = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        refuse(f"no Kafka broker: {error}. To use a running one, set STREAMGMM_TEST_BROKER=HOST:PORT")


@pytest.fixture(params=CLIENTS)
def client_name(request, monkeypatch):
    """Runs a test with each client, which the command takes from the environment."""
    monkeypatch.setenv("STREAMGMM_KAFKA_CLIENT", request.param)
    return request.param


@pytest.fixture(autouse=True)
def _quick_exit(monkeypatch):
    monkeypatch.setenv(QUICK_EXIT, "1")


@pytest.fixture
def _brisk(monkeypatch):
    monkeypatch.setitem(ClusterMetadata.DEFAULT_CONFIG, "retry_backoff_ms", 5)  # no setting reaches this one
    for name, value in BRISK.items():
        monkeypatch.setenv(f"STREAMGMM_KAFKA_{name.upper().replace('.', '_')}", value)


@pytest.fixture
def address(request, _brisk):
    return EXISTING or request.getfixturevalue("own_broker").address


@pytest.fixture
def kafka(address, client_name):
    with Cluster(address, client_name) as cluster:
        yield cluster


@pytest.fixture
def own_kafka(own_broker, client_name, _brisk):
    with Cluster(own_broker.address, client_name) as cluster:
        yield cluster
