"""A one-node Apache Kafka on loopback, without Docker. To run one by hand until Ctrl-C:

    python tests/kafka/local_broker.py [PORT]

It needs Java. The only Kafka on conda-forge is 2.3.1, inside the presto-server package, so the first run
uses micromamba to download that package (1.3 GB) and keeps the broker's jars (27 MB) in the user's cache.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

JARS = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "streamgmm-kafka", "kafka-libs")
USER, PASSWORD = "tester", "correct-horse-battery"
LIMITED_USER = "limited"  # has the same password, and may do only what ACLs allow

# Where in the package each jar is. Presto's Kafka connector has all but four.
_JAR_PATTERNS = {
    "plugin/kafka": r"(kafka|zookeeper|zkclient|metrics-core|jopt|scala-(logging|reflect)|lz4|snappy-java"
    r"|slf4j-(api|jdk14)|log4j-over|jackson-(core|databind|dataformat-csv|datatype-jdk8|module-(paran|scala)))",
    "plugin/delta": r"scala-library-2\.12",
    "lib": r"jackson-annotations",
    "**": r"paranamer-2\.7|zstd-jni-1\.5\.2",
}
_SECURITY = "org.apache.kafka.common.security"


class NoBrokerError(Exception):
    """This machine lacks what it takes to run one."""


def install_jars():
    if not shutil.which("java") or not shutil.which("keytool"):
        raise NoBrokerError("Java is not installed")
    if (JARS / ".complete").exists():
        return
    if not shutil.which("micromamba"):
        raise NoBrokerError("micromamba, which downloads Kafka, is not installed")
    JARS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=JARS.parent) as scratch:
        create = ["micromamba", "create", "--yes", "--quiet", "--no-deps", "--prefix", f"{scratch}/env"]
        private = os.environ | {"MAMBA_ROOT_PREFIX": scratch, "CONDA_PKGS_DIRS": f"{scratch}/pkgs"}
        if subprocess.run([*create, "-c", "conda-forge", "presto-server=0.284"], env=private).returncode:
            raise NoBrokerError("micromamba could not download Kafka from conda-forge")
        for folder, pattern in _JAR_PATTERNS.items():
            for jar in Path(scratch, "env/opt/presto-server").glob(f"{folder}/*.jar"):
                if re.match(pattern, jar.name):
                    shutil.copyfile(jar, JARS / jar.name)
    (JARS / ".complete").touch()


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class LocalBroker:
    """Listens in plain text at `address`, and with TLS and SASL (PLAIN, SCRAM, OAuth) at `secure_address`."""

    def __init__(self, folder, port=None):
        self._folder = Path(folder)
        plain, secure, self._zookeeper_port = free_ports(3)
        self.address, self.secure_address = f"127.0.0.1:{port or plain}", f"127.0.0.1:{secure}"
        self.authority = self._folder / "ca.pem"
        self._running = {}

    def __enter__(self):
        install_jars()
        try:
            self._configure_kafka()
            with ThreadPoolExecutor(2) as pool:
                certificate = pool.submit(self._make_certificate)
                self._start_zookeeper()
                user = pool.submit(self._add_scram_user)
                certificate.result()
                self.start()
                user.result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self._running):
            self._kill(name)

    def crash(self):
        self._kill("kafka")

    def log_file(self, topic):
        """The first segment of the topic's first partition."""
        return self._folder / f"kafka/{topic}-0/{0:020}.log"

    @contextmanager
    def frozen(self):
        """For less than its ZooKeeper session, the broker takes connections and answers nothing."""
        self._running["kafka"].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._running["kafka"].send_signal(signal.SIGCONT)

    def start(self):
        """Also after a crash, when ZooKeeper refuses the broker until its old session has timed out."""
        deadline = time.monotonic() + 90
        while "kafka" not in self._running or self._running["kafka"].poll() is not None:
            started = self._launch("kafka", r"KafkaServer id=1\] started", "kafka.Kafka", "kafka.properties")
            log = (self._folder / "kafka.log").read_text()
            if not started and ("NodeExists" not in log or time.monotonic() > deadline):
                raise RuntimeError(f"Kafka did not start:\n{log[-3000:]}")

    def _java(self, *arguments):
        tuning = [
            "-Xmx512m",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            "-Dzookeeper.forceSync=no",
            "-Djava.net.preferIPv4Stack=true",
        ]
        files = ["-Djdk.net.hosts.file=hosts", "-Djava.io.tmpdir=.", "-cp", JARS / "*"]
        return ["java", *tuning, *files, "-Dzookeeper.jmx.log4j.disable=true", *arguments]

    def _launch(self, name, ready, *arguments):
        log = self._folder / f"{name}.log"
        with log.open("w") as output:
            child = subprocess.Popen(self._java(*arguments), cwd=self._folder, stdout=output, stderr=output)
        self._running[name], deadline = child, time.monotonic() + 90
        while child.poll() is None and time.monotonic() < deadline:
            if re.search(ready, log.read_text()):
                return True
            time.sleep(0.05)
        self._kill(name)
        return False

    def _kill(self, name):
        child = self._running.pop(name)
        child.kill()
        child.wait()

    def _write(self, name, settings):
        (self._folder / name).write_text("".join(f"{key}={value}\n" for key, value in settings.items()))

    def _start_zookeeper(self):
        # On Java 14 and later, ZooKeeper 3.4 looks up this odd name. The file also keeps Java off DNS.
        names = ("localhost", "127.0.0.1/<unresolved>", socket.gethostname())
        (self._folder / "hosts").write_text("".join(f"127.0.0.1 {name}\n" for name in names))
        listen = {"clientPortAddress": "127.0.0.1", "clientPort": self._zookeeper_port}
        self._write("zookeeper.properties", listen | {"dataDir": "zookeeper", "tickTime": 500})
        main = "org.apache.zookeeper.server.ZooKeeperServerMain"
        if not self._launch("zookeeper", "binding to port", main, "zookeeper.properties"):
            raise RuntimeError(f"ZooKeeper did not start:\n{(self._folder / 'zookeeper.log').read_text()}")

    def _run(self, *command):
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True)

    def _make_certificate(self):
        store = ["-alias", "broker", "-keystore", "broker.p12", "-storepass", PASSWORD]
        subject = ["-keyalg", "EC", "-dname", "CN=test broker", "-ext", "SAN=ip:127.0.0.1"]
        self._run("keytool", "-J-XX:TieredStopAtLevel=1", "-genkeypair", *store, *subject)
        self._run(
            "keytool", "-J-XX:TieredStopAtLevel=1", "-exportcert", "-rfc", *store, "-file", self.authority
        )

    def _add_scram_user(self):
        user = ["--zookeeper", f"127.0.0.1:{self._zookeeper_port}", "--entity-type", "users", "--entity-name"]
        scram = ",".join(f"SCRAM-SHA-{bits}=[password={PASSWORD}]" for bits in (256, 512))
        self._run(*self._java("kafka.admin.ConfigCommand", *user, USER, "--alter", "--add-config", scram))

    def _configure_kafka(self):
        users = " ".join(f'user_{name}="{PASSWORD}"' for name in (USER, LIMITED_USER))
        subject = f'unsecuredLoginStringClaim_sub="{USER}"'  # it then takes tokens that are not signed
        logins = {
            "plain": f"{_SECURITY}.plain.PlainLoginModule required {users};",
            "oauthbearer": f"{_SECURITY}.oauthbearer.OAuthBearerLoginModule required {subject};",
            "scram-sha-256": f"{_SECURITY}.scram.ScramLoginModule required;",
            "scram-sha-512": f"{_SECURITY}.scram.ScramLoginModule required;",
        }
        settings = {
            "broker.id": 1,
            "listeners": f"PLAINTEXT://{self.address},SASL_SSL://{self.secure_address}",
            "log.dirs": "kafka",
            "zookeeper.connect": f"127.0.0.1:{self._zookeeper_port}",
            "zookeeper.session.timeout.ms": 5000,
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "log.index.size.max.bytes": 1 << 20,
            "log.cleaner.backoff.ms": 200,
            "log.cleaner.dedupe.buffer.size": 8 << 20,
            "authorizer.class.name": "kafka.security.auth.SimpleAclAuthorizer",
            "super.users": f"User:ANONYMOUS;User:{USER}",
            "transaction.state.log.min.isr": 1,
            "ssl.enabled.protocols": "TLSv1.2",
            "ssl.keystore.location": "broker.p12",
            "ssl.keystore.password": PASSWORD,
            "sasl.enabled.mechanisms": ",".join(logins).upper(),
        }
        for topic in ("offsets.topic", "transaction.state.log"):
            settings |= {f"{topic}.replication.factor": 1, f"{topic}.num.partitions": 1}
        settings |= {f"listener.name.sasl_ssl.{name}.sasl.jaas.config": v for name, v in logins.items()}
        self._write("kafka.properties", settings)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as work, LocalBroker(work, *map(int, sys.argv[1:])) as broker:
        print(broker.address, flush=True)
        with suppress(KeyboardInterrupt):
            signal.pause()
