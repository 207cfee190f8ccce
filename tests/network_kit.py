"""Machines on a switch, as network namespaces that reach nothing else. They need no privilege."""

import contextlib
import os
import subprocess
import sys

from tests.processes import PATIENCE, ROOT

# Prints, for each address, what answers a greeting in HTTP/2, which TensorFlow's server speaks.
_KNOCK = r"""
import socket, sys
for host in sys.argv[2:]:
    try:
        with socket.create_connection((host, int(sys.argv[1])), 1) as call:
            call.settimeout(60)
            call.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            print("server" if call.recv(9)[3:4] == b"\4" else "other")
    except TimeoutError:
        print("dropped")
    except OSError:
        print("closed")
"""


class Machine:
    """It lasts as long as `stack`, and so does all that is started on it."""

    def __init__(self, stack, making):
        self._stack, self._entering = stack, []
        holder = self.start(*making, "sh", "-c", "ip link set lo up; echo up; exec cat")
        assert holder.stdout.readline() == "up\n"
        self.pid = holder.pid
        self._entering = ["nsenter", f"-t{self.pid}", "-U", "-n", "-m", "--preserve-credentials"]
        self._entering.append(f"--wd={ROOT}")

    def start(self, *command, **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        words = [*self._entering, *map(str, command)]
        process = subprocess.Popen(words, env=os.environ | variables, text=True, **pipes)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def run(self, *command):
        return output_of(self.start(*command))

    def knock(self, port, *hosts):
        return self.run(sys.executable, "-c", _KNOCK, port, *hosts).split()

    def learn(self, **names):
        with self.names.open("a") as file:
            file.writelines(f"{address} {name}\n" for name, address in names.items())

    def plug_in(self, folder, *addresses):
        """A new machine on this one's switch, with an /etc/hosts of its own."""
        other = Machine(self._stack, [*self._entering, "unshare", "-nm"])
        cable = f"to{other.pid}"
        self.run(*f"ip link add {cable} type veth peer name eth0 netns {other.pid}".split())
        self.run(*f"ip link set {cable} master switch up".split())
        for address in addresses:
            rest = "/64 dev eth0 nodad" if ":" in address else "/24 dev eth0"
            other.run(*f"ip address add {address}{rest}".split())
        other.run("ip", "link", "set", "eth0", "up")
        other.names = folder / f"hosts-{other.pid}"
        other.learn(localhost="127.0.0.1")
        other.run("mount", "--bind", other.names, "/etc/hosts")
        return other


@contextlib.contextmanager
def switch():
    with contextlib.ExitStack() as stack:
        machine = Machine(stack, ["unshare", "-rnm"])
        machine.run("ip", "link", "add", "switch", "up", "type", "bridge")
        yield machine


def output_of(process):
    out, messages = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, messages
    return out
