"""Azurite, Microsoft's emulator of Azure Blob Storage, on loopback."""

import base64
import os
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from support.s3_server import free_port

PROGRAM = "azurite-blob"
ACCOUNT = "dummyaccount"
KEY = base64.b64encode(b"a dummy key, for tests on loopback".ljust(64, b"!")).decode()
_SECONDS_TO_START = 60


def connection_string(origin: str, credential: str = f"AccountKey={KEY}") -> str:
    return f"AccountName={ACCOUNT};{credential};BlobEndpoint={origin}/{ACCOUNT}"


def point_azure_at(origin: str) -> None:
    """Replace every Azure variable of this process and its children."""
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        del os.environ[name]
    os.environ["AZURE_STORAGE_CONNECTION_STRING"] = connection_string(origin)
    # Even a client that misses the key then asks no metadata service and runs no `az`.
    os.environ["AZURE_TOKEN_CREDENTIALS"] = "EnvironmentCredential"


@dataclass(frozen=True)
class AzureServer:
    origin: str

    @property
    def endpoint(self) -> str:
        return f"{self.origin}/{ACCOUNT}"

    def client(self) -> Any:
        from azure.storage.blob import BlobServiceClient

        text = connection_string(self.origin)
        return BlobServiceClient.from_connection_string(text, api_version="2023-11-03")

    def new_container(self) -> Any:
        return self.client().create_container(f"container-{uuid.uuid4().hex[:12]}")


@contextmanager
def running_azurite(
    folder: str | None = None, certificates: str | None = None
) -> Iterator[AzureServer]:
    """Start Azurite, with its data in a temporary folder under `folder`.

    It speaks HTTPS and takes tokens if `certificates` has a `public.crt` and a `private.key`.
    """
    port = free_port()
    command = [PROGRAM, "--disableTelemetry", "--silent", "--blobHost=127.0.0.1"]
    command += [f"--blobPort={port}", "--blobKeepAliveTimeout=600"]
    if certificates:
        command += [f"--cert={certificates}/public.crt", f"--key={certificates}/private.key"]
        command += ["--oauth=basic"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    quiet = subprocess.DEVNULL
    with tempfile.TemporaryDirectory(prefix="azurite-", dir=folder) as scratch:
        process = subprocess.Popen(
            command, cwd=scratch, env=environment, stdin=quiet, stdout=quiet, stderr=quiet
        )
        try:
            _wait_until_ready(port, process)
            yield AzureServer(f"{'https' if certificates else 'http'}://127.0.0.1:{port}")
        finally:
            process.kill()
            process.wait()


def _wait_until_ready(port: int, process: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise RuntimeError(f"Azurite did not start on port {port}.")
