"""Real Apache Kafka, in KRaft mode on loopback."""

import base64
import contextlib
import json
import os
import signal
import socket
import uuid

from confluent_kafka import KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from geowatch.brokers import BrokerSettings
from tests.support import jvm
from tests.support.machine import free_port, locked
from tests.support.waiting import until

# Topics are still created automatically, so that tests can show that geowatch never causes it.
PROPERTIES = {
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "offsets.topic.num.partitions": 2,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 500,
    "group.consumer.min.heartbeat.interval.ms": 500,
    "group.consumer.heartbeat.interval.ms": 500,
    "group.share.min.heartbeat.interval.ms": 500,
    "group.share.heartbeat.interval.ms": 500,
    "share.coordinator.state.topic.min.isr": 1,
    "share.coordinator.state.topic.num.partitions": 1,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
    "log.retention.check.interval.ms": 1000,
    "log.cleaner.backoff.ms": 500,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
    "log.index.size.max.bytes": 1 << 20,
    "log.initial.task.delay.ms": 1000,
    "num.network.threads": 2,
    "num.io.threads": 4,
    "background.threads": 2,
}


class Kafka:
    """A running cluster, as tests see it."""

    replicas = 1

    def __init__(self, bootstrap):
        self.bootstrap = bootstrap
        self.settings = BrokerSettings(kafka={"bootstrap": bootstrap})
        self.config = f'[kafka]\nbootstrap = "{bootstrap}"\n'

    def admin(self):
        """Make an admin client. Keep it in a variable while you wait for its futures."""
        return AdminClient(
            {
                "bootstrap.servers": self.bootstrap,
                "allow.auto.create.topics": False,
                "reconnect.backoff.max.ms": 200,
                "log_level": 0,
            }
        )

    def tool(self, main_class, *args, stdin=""):
        """Run one of Kafka's own tools and return its output. `args` must include `--bootstrap-server`."""
        return jvm.run(*jvm.java(main_class, *args), stdin=stdin)

    def create_topic(self, name, partitions, **configs):
        """Create a topic and wait for its leaders. In `configs`, `_` may stand for `.`."""
        config = {key.replace("_", "."): str(value) for key, value in configs.items()}
        admin = self.admin()

        def created():
            topic = NewTopic(name, partitions, self.replicas, config=config)
            try:
                admin.create_topics([topic], request_timeout=90)[name].result()
            except KafkaException as error:
                if error.args[0].code() == KafkaError.INVALID_REPLICATION_FACTOR:
                    return False  # A broker that has just started is still fenced.
                raise
            return True

        until(created)
        until(lambda: _serves(admin, name, partitions), f"the leaders of {name} serve")

    def delete_topic(self, name):
        admin = self.admin()
        admin.delete_topics([name], request_timeout=90)[name].result()
        until(lambda: name not in admin.list_topics(timeout=90).topics)

    def leaders(self, topic):
        """The node that leads each partition; -1 where none does."""
        partitions = self.admin().list_topics(topic, timeout=90).topics[topic].partitions
        return {number: partition.leader for number, partition in partitions.items()}


def _serves(admin, topic, partitions):
    known = admin.list_topics(topic, timeout=90).topics[topic].partitions
    if len(known) < partitions or any(partition.leader < 0 for partition in known.values()):
        return False
    wanted = {TopicPartition(topic, number): OffsetSpec.latest() for number in range(partitions)}
    failures = [end.exception() for end in admin.list_offsets(wanted, request_timeout=5).values()]
    return not any(failures)


class KafkaCluster(Kafka):
    """A cluster of a test's own, for faults and security. Nodes count from 0.

    Node 0 is also the only controller: to lose a leader while the rest go on, stop another node.
    With `separate_controller`, the controller is a process of its own, which outlives every broker.
    `listeners` maps more listener names to their protocols, as in `{"SECURE": "SASL_SSL"}`, and
    `address(name)` tells where they are. `format_args` go to the storage tool (`--add-scram`).
    """

    def __init__(
        self,
        directory,
        brokers=1,
        properties=None,
        listeners=None,
        format_args=(),
        heap="512m",
        flags=None,
        classpath=None,
        separate_controller=False,
    ):
        self.directory = directory
        self.nodes = range(brokers)
        self.replicas = min(brokers, 3)
        self.owner = os.getpid()
        self.processes = {}
        self._protocols = {"PLAINTEXT": "PLAINTEXT", **(listeners or {})}
        self._ports = {(name, node): free_port() for name in self._protocols for node in self.nodes}
        self._controller_node = brokers if separate_controller else 0
        self._controller = f"127.0.0.1:{free_port()}"
        self._properties = properties or {}
        self._format_args = format_args
        self._jvm = {"heap": heap, "flags": jvm.QUICK_START if flags is None else flags, "path": classpath}
        super().__init__(",".join(self.address(node=node) for node in self.nodes))

    def address(self, listener="PLAINTEXT", node=0):
        return f"127.0.0.1:{self._ports[listener, node]}"

    def __enter__(self):
        cluster_id = base64.urlsafe_b64encode(b"\0" + uuid.uuid4().bytes[1:]).decode().rstrip("=")
        nodes = sorted({*self.nodes, self._controller_node})
        for node in nodes:
            self._format(node, cluster_id)
        try:
            self.start(*nodes)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in list(self.processes):
            self.kill(node)

    def start(self, *nodes):
        """Start nodes (node 0 by default), and wait until they serve."""
        for node in nodes or [0]:
            level = "warn" if node in self.nodes else "info"
            command = jvm.java("kafka.Kafka", self._file(node, "properties"), log_level=level, **self._jvm)
            self.processes[node] = jvm.spawn(command, self._file(node, "log"), self.owner)
        for node in set(nodes or [0]) & set(self.nodes):
            until(lambda node=node: self._answers(node), lambda node=node: self.log(node), timeout=240)

    def stop(self, node=0):
        """Stop a node with a controlled shutdown."""
        self.processes[node].terminate()
        self.processes[node].wait(180)
        self.kill(node)

    def kill(self, node=0):
        process = self.processes.pop(node)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def kill_and_wait_until_fenced(self, node=0):
        """Kill a broker, and wait until the controller has taken its partitions away."""
        log = self._file(self._controller_node, "log")
        fenced = f"Fencing broker {node} ".encode()
        self.kill(node)
        known = log.stat().st_size
        until(lambda: fenced in log.read_bytes()[known:], lambda: self.log(self._controller_node))

    def freeze(self, node=0):
        """The node keeps its connections and answers nothing, until `thaw`."""
        self.processes[node].send_signal(signal.SIGSTOP)

    def thaw(self, node=0):
        self.processes[node].send_signal(signal.SIGCONT)

    def log(self, node=0):
        return self._file(node, "log").read_text(errors="replace")[-4000:]

    def _file(self, node, suffix):
        return self.directory / f"kafka-{node}.{suffix}"

    def _format(self, node, cluster_id):
        roles, listeners = [], []
        if node in self.nodes:
            roles.append("broker")
            listeners += [f"{name}://{self.address(name, node)}" for name in self._protocols]
        if node == self._controller_node:
            roles.append("controller")
            listeners.append(f"CONTROLLER://{self._controller}")
        protocols = {**self._protocols, "CONTROLLER": "PLAINTEXT"}
        properties = PROPERTIES | {
            "node.id": node,
            "process.roles": ",".join(roles),
            "controller.quorum.voters": f"{self._controller_node}@{self._controller}",
            "listeners": ",".join(listeners),
            "listener.security.protocol.map": ",".join(f"{name}:{kind}" for name, kind in protocols.items()),
            "log.dirs": self._file(node, "data"),
            "offsets.topic.replication.factor": self.replicas,
            "transaction.state.log.replication.factor": self.replicas,
            "share.coordinator.state.topic.replication.factor": self.replicas,
        }
        self.directory.mkdir(parents=True, exist_ok=True)
        file = self._file(node, "properties")
        file.write_text("".join(f"{key}={value}\n" for key, value in (properties | self._properties).items()))
        self.tool("kafka.tools.StorageTool", "format", f"-t={cluster_id}", "-c", file, *self._format_args)

    def _answers(self, node):
        assert self.processes[node].poll() is None, f"Kafka exited:\n{self.log(node)}"
        try:
            socket.create_connection(("127.0.0.1", self._ports["PLAINTEXT", node]), 5).close()
            return node in Kafka(self.address(node=node)).admin().list_topics(timeout=2).brokers
        except (OSError, KafkaException):
            return False


@contextlib.contextmanager
def shared_kafka(tmp_path_factory):
    """One broker for the whole run, or the one that GEOWATCH_TEST_KAFKA names."""
    if bootstrap := os.environ.get("GEOWATCH_TEST_KAFKA"):
        yield Kafka(bootstrap)
    elif workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        yield from _shared_by_workers(tmp_path_factory.getbasetemp().parent / "kafka", int(workers))
    else:
        with KafkaCluster(tmp_path_factory.mktemp("kafka"), heap="1g") as cluster:
            yield cluster


def _shared_by_workers(directory, workers):
    """The last worker to finish ends the broker; if some never use it, it ends with their parent."""
    note = directory / "broker.json"
    with locked(directory / "lock"):
        if not note.exists():
            cluster = KafkaCluster(directory, heap="1g")
            cluster.owner = os.getppid()
            cluster.__enter__()
            note.write_text(json.dumps([cluster.bootstrap, cluster.processes[0].pid]))
    bootstrap, pid = json.loads(note.read_text())
    yield Kafka(bootstrap)
    (directory / f"done-{os.getpid()}").touch()
    if len(list(directory.glob("done-*"))) >= workers:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
