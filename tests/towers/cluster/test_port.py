"""Who can reach a cluster's port, between network namespaces."""

import json
import sys

import pytest

from tests import network_kit, processes
from tests.network_kit import output_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux has network namespaces"),
]
PORT = 2222
PAUSE = """
import sys

def pause(step):
    if step.step == 1:
        print("paused", file=sys.stderr, flush=True)
        sys.stdin.read()
"""


@pytest.fixture
def machines(tmp_path):
    """Two hosts and a stranger. The second host calls from the first of its two addresses."""
    with network_kit.switch() as switch:
        first = switch.plug_in(tmp_path, "10.0.0.1", "fd00::1")
        second = switch.plug_in(tmp_path, "10.0.0.2", "10.0.0.22", "fd00::2", "fd00::ff:22")
        second.run("ip", "route", "add", "fd00::1", "dev", "eth0", "src", "fd00::2")
        yield first, second, switch.plug_in(tmp_path, "10.0.0.3", "fd00::3")


def start_host(machine, names, index, variables=(), **settings):
    cluster = {"worker": [f"{name}:{PORT}" for name in names]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
    flags = processes.as_flags(stage="body", train_steps=3, **settings)
    return machine.start(sys.executable, "train.py", *flags, TF_CONFIG=config, **dict(variables))


def wait_for(text, host):
    said = ""
    while text not in said:
        said += (line := host.stderr.readline())
        assert line, said


@pytest.mark.parametrize("names", [("one", "two"), ("[fd00::1]", "[fd00::ff:22]")], ids=str)
def test_two_hosts_train_and_a_third_machine_cannot_connect(tmp_path, machines, names):
    """The second host is called at one address, and calls from its other."""
    first, second, stranger = machines
    (tmp_path / "hook.py").write_text(PAUSE)
    settings = {"model_dir": tmp_path / "run", "hook": f"{tmp_path}/hook.py:pause"}
    proxy = {"http_proxy": "http://127.0.0.1:9"}  # Nothing is there.
    first.learn(one="127.0.1.1")  # As Debian sets a machine up.
    second.learn(two="127.0.1.1")
    hosts = [start_host(machines[n], names, n, proxy, **settings) for n in range(2)]
    for host in hosts:
        wait_for("waiting for the others", host)
    assert "server" not in stranger.knock(PORT, "10.0.0.1", "10.0.0.22")
    first.learn(two="10.0.0.22")  # Only now, as in Kubernetes.
    second.learn(one="10.0.0.1")
    for host in hosts:
        wait_for("paused", host)

    assert second.knock(PORT, "10.0.0.1" if names[0] == "one" else "fd00::1") == ["server"]
    every = ("10.0.0.1", "::ffff:10.0.0.1", "fd00::1", "10.0.0.2", "10.0.0.22", "fd00::ff:22")
    assert stranger.knock(PORT, *every) == ["dropped"] * len(every)
    assert stranger.knock(PORT + 1, *every) == ["closed"] * len(every)  # So it has a route.
    for host in hosts:
        host.stdin.close()
        host.stdin = None
    chief, worker = (json.loads(output_of(host))["stages"]["body"] for host in hosts)
    assert chief["step"] == 3 and chief["digest"] == worker["digest"]


OPENING = """
import os, sys
import tensorflow as tf
from towers.cluster.port_filter import address_of, only_from

os.environ["TF_GRPC_REUSE_PORT"] = "true"
others = [f"10.1.0.{n}" for n in range(200)] + [f"fd01::{n}" for n in range(20)]
with only_from([address_of(each) for each in (*others, "::ffff:10.0.0.2", "fd00::2")], 2222):
    server = tf.distribute.Server({"worker": ["localhost:2222"]}, start=False)
    print("open", file=sys.stderr, flush=True)
    input()
server.start()
print("started", file=sys.stderr, flush=True)
input()
"""


@pytest.mark.parametrize("has_ipv6", [True, False])
def test_the_port_is_shut_from_its_first_moment(machines, has_ipv6):
    first, second, stranger = machines
    own = ("10.0.0.1", "fd00::1") if has_ipv6 else ("10.0.0.1",)
    if not has_ipv6:  # As in many containers. gRPC then opens an IPv4 socket.
        first.run("ip", "address", "del", "::1/128", "dev", "lo")
    host = first.start(sys.executable, "-c", OPENING)
    wait_for("open\n", host)
    # Several times, since sockets that share a port would each get some of the calls.
    assert set(stranger.knock(PORT, *own * 4)) == {"dropped"}
    print(file=host.stdin, flush=True)
    wait_for("started\n", host)
    assert set(second.knock(PORT, *own)) == {"server"}
    assert set(stranger.knock(PORT, *own)) == {"dropped"}


CROWDED = """
import sys
from towers.cli.main import main
from towers.cluster import server
from towers.cluster.port_filter import address_of

# More addresses than the kernel takes in one filter.
server.sources_of_others = lambda *_: {address_of(f"fd01::{n}") for n in range(500)}
sys.exit(main(command="train"))
"""


def test_a_port_that_cannot_be_restricted_stops_the_command(tmp_path, machines):
    flags, config = processes.as_flags(model_dir=tmp_path / "run"), processes.tf_configs(2)[0]
    host = machines[0].start(sys.executable, "-c", CROWDED, *flags, TF_CONFIG=config)
    messages = host.communicate(timeout=processes.PATIENCE)[1]
    assert host.returncode == 2 and "Cannot keep the port of 127.0.0.1" in messages, messages
    assert not (tmp_path / "run").exists()
