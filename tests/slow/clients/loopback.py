"""Keeps a client on loopback, and notes any other host that it asks for."""

import sys


def refuse_other_hosts():
    """Returns the list of the hosts that are refused from now on."""
    refused = []

    def check(event, arguments):
        if event == "socket.getaddrinfo":
            host = arguments[0]
        elif event == "socket.connect":
            _, address = arguments
            if not isinstance(address, tuple):  # the path of a Unix socket
                return
            host = address[0]
        else:
            return
        if host not in ("127.0.0.1", b"127.0.0.1"):
            refused.append(repr(host))
            raise PermissionError(f"{host!r} is not loopback")

    sys.addaudithook(check)
    return refused
