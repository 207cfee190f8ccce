"""TensorFlow's server, which runs any graph for any caller, on a port that only hosts can reach."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator

import tensorflow as tf

from towers.cluster.greeting import host_and_port, sources_of_others
from towers.cluster.port_filter import only_from
from towers.errors import UserError

_SHARE_PORT, _NO_PROXY = "TF_GRPC_REUSE_PORT", "no_grpc_proxy"


@functools.cache  # A server cannot be stopped, so a second run in this process shares it.
def started_server(addresses: tuple[str, ...], index: int, config: bytes) -> tf.distribute.Server:
    """`config` is a serialised ConfigProto, whose time-out also bounds the wait for the others."""
    options = tf.compat.v1.ConfigProto.FromString(config)
    sources = sources_of_others(addresses, index, options.operation_timeout_in_ms / 1000)
    # gRPC would follow http_proxy, and a proxy's address is not admitted.
    direct = os.environ.get(_NO_PROXY, os.environ.get("no_proxy", ""))
    names = [host_and_port(address)[0] for address in addresses]
    os.environ[_NO_PROXY] = ",".join(filter(None, [direct, *names]))
    try:
        with only_from(sources, host_and_port(addresses[index])[1]), _sharing_its_port():
            server = tf.distribute.Server(
                {"worker": list(addresses)},
                job_name="worker",
                task_index=index,
                config=options,
                start=False,
            )
    except tf.errors.OpError as error:
        raise UserError(
            f"Cannot listen at {addresses[index]} ({error.message}). Is that port in use?"
        ) from None
    except OSError as error:
        raise UserError(
            f"Cannot keep the port of {addresses[index]} to the cluster's hosts ({error}), and "
            "whoever reached it could run code as you. Run the hosts on a Linux kernel, or train "
            "on one host with TF_CONFIG='{}'."
        ) from None
    server.start()
    return server


@contextlib.contextmanager
def _sharing_its_port() -> Iterator[None]:
    os.environ[_SHARE_PORT] = "true"
    try:
        yield
    finally:
        del os.environ[_SHARE_PORT]
