"""Several hosts on one machine, on a network that leads nowhere else.

A host is a set of Linux namespaces: its own network, mounts and processes. They have no names, so no two tests can
share one. They last as long as the host's first process, which ends with its standard input, however the test ends.
The kernel then kills the host's other processes, and removes its links and mounts.
"""

import ipaddress
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

SUBNET = ipaddress.ip_network("192.0.2.0/24")  # which is set aside for examples
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc"]


def why_no_hosts():
    """Returns the reason that hosts cannot be made here, or None if they can."""
    if sys.platform != "linux":
        return "namespaces take Linux"
    for program in ("unshare", "nsenter", "mount", "ip", "bash"):
        if not shutil.which(program):
            return f"`{program}` is not on the path"
    links = "ip link add switch type bridge && ip link add port type veth peer name eth0"
    trial = subprocess.run([*_UNSHARE, "sh", "-c", links], capture_output=True, text=True)
    if trial.returncode:
        return f"namespaces cannot be made, which takes root: {trial.stderr.strip()}"
    return None


class Namespaces:
    """One set of namespaces, and the processes in them."""

    def __init__(self):
        first_process = ["bash", "-c", "echo up; read"]  # bash reaps orphans, as a first process must
        self._keeper = subprocess.Popen([*_UNSHARE, *first_process], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._keeper.stdout.readline() == b"up\n"
        [first] = psutil.Process(self._keeper.pid).children()
        self.pid = first.pid
        self._network = _network_of(self.pid)
        assert self._network != _network_of(os.getpid())
        self._started = []

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
        self._keeper.communicate()

    def start(self, command, **options):
        """Starts a command here. Its process is a child of the one that is returned, which has the same status."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--pid"]
        process = subprocess.Popen([*enter, *map(str, command)], stdin=subprocess.DEVNULL, **options)
        self._started.append(process)
        return process

    def run(self, *command):
        """Returns the output of a command, which must succeed."""
        process = self.start(command, stdout=subprocess.PIPE, text=True)
        output, _ = process.communicate()
        assert process.returncode == 0, command
        return output

    def ip(self, *arguments):
        """Returns what `ip` lists here, such as links or routes."""
        return json.loads(self.run("ip", "-json", "-details", *arguments))

    def processes(self, *words):
        """Returns the live processes here whose command lines hold all of these words."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):  # it has ended since it was listed
                if _network_of(process.pid) == self._network and set(words) <= set(process.cmdline()):
                    found.append(process)
        return found

    def kill_all(self):
        """Kills all that was started here, and what that started."""
        keeping_it_up = {self._keeper.pid, self.pid}
        while others := [process for process in self.processes() if process.pid not in keeping_it_up]:
            for process in others:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


class Host(Namespaces):
    """A host whose one link, `eth0`, leads to a port of the switch."""

    def __init__(self, switch, number):
        super().__init__()
        self.address = str(SUBNET[number])
        self._switch = switch
        self._port = f"port{number}"

    def connect(self):
        link = ["ip", "link", "add", self._port, "type", "veth", "peer", "name", "eth0", "netns", str(self.pid)]
        subprocess.run(["nsenter", f"--target={self._switch.pid}", "--net", *link], check=True)
        self._switch.run("ip", "link", "set", self._port, "up")
        self.mend_link()
        self.run("ip", "address", "add", f"{self.address}/{SUBNET.prefixlen}", "dev", "eth0")
        self.run("ip", "link", "set", "eth0", "up")
        self.run("ip", "link", "set", "lo", "up")
        self.run("mount", "--bind", os.devnull, "/etc/resolv.conf")  # so that it knows of no name server

    def cut_link(self):
        """Makes the switch drop this host's packets, without a word to either end."""
        self._switch.run("ip", "link", "set", self._port, "nomaster")

    def mend_link(self):
        self._switch.run("ip", "link", "set", self._port, "master", "switch")

    @contextmanager
    def seeing(self, other, at, read_only=False):
        """Has this host alone see the file or folder `other` at the path `at`."""
        self.run("mount", "--bind", "-o", "ro" if read_only else "rw", other, at)
        try:
            yield
        finally:
            self.run("umount", "--lazy", at)


@contextmanager
def network(size):
    """Gives so many hosts, which are joined by a switch in namespaces of its own."""
    with ExitStack() as stack:
        switch = stack.enter_context(closing(Namespaces()))
        switch.run("ip", "link", "add", "switch", "up", "type", "bridge")
        hosts = [stack.enter_context(closing(Host(switch, number))) for number in range(1, size + 1)]
        for host in hosts:
            host.connect()
        assert_closed(switch, hosts)
        yield switch, hosts


def assert_closed(switch, hosts):
    """Reads the links and routes of every namespace, and requires that none leads out. It sends no packet."""
    ports = {link["ifindex"]: link for link in _links(switch) if link["ifname"] != "switch"}
    assert len(ports) == len(hosts)
    for host in hosts:
        [link] = _links(host)
        port = ports.pop(link["link_index"])
        assert link["linkinfo"]["info_kind"] == port["linkinfo"]["info_kind"] == "veth"
        assert port["link_index"] == link["ifindex"]
        # An index means something only in its namespace, so the link's far end must be in the switch's.
        assert link["link_netnsid"] == _id_of_network(switch, seen_from=host)
        assert port["link_netnsid"] == _id_of_network(host, seen_from=switch)
    for namespaces in (switch, *hosts):
        for family in ("-4", "-6"):
            for route in namespaces.ip(family, "route", "show", "table", "all"):
                assert route["dst"] != "default", route
                assert "gateway" not in route, route
                assert _is_inside(ipaddress.ip_network(route["dst"])), route


def _links(namespaces):
    """Returns the links but for loopback, and for the tunnels that some kernels put in every namespace, unused."""
    links = namespaces.ip("link", "show")
    usable = [link for link in links if "UP" in link["flags"] or "link_netnsid" in link]
    return [link for link in usable if link["ifname"] != "lo"]


def _id_of_network(namespaces, seen_from):
    """Returns the number by which one network namespace knows another."""
    # `ip` tells it only for a namespace with a name. The name is given in mounts that end with this command.
    name_it = f"mount -t tmpfs none /run && ip netns attach other {namespaces.pid} && ip -json netns list"
    command = ["nsenter", f"--target={seen_from.pid}", "--net", "unshare", "--mount", "sh", "-c", name_it]
    [named] = json.loads(subprocess.check_output(command))
    return named["id"]


def _is_inside(addresses):
    if addresses.version == 6:
        return addresses.is_loopback or addresses.is_link_local or addresses.is_multicast
    return addresses.is_loopback or addresses.subnet_of(SUBNET)


def _network_of(pid):
    return Path(f"/proc/{pid}/ns/net").stat().st_ino
