"""Helpers for the tests of Azure."""

from datetime import UTC, datetime, timedelta

from azure.storage.blob import generate_container_sas

from support.azure_server import ACCOUNT, KEY
from support.fault_proxy import Fault

CONNECTION = "AZURE_STORAGE_CONNECTION_STRING"


def url_of(container, prefix="store"):
    return f"az://{container.container_name}/{prefix}"


def sas_for(container, permission="rwdl"):
    expiry = datetime.now(UTC) + timedelta(hours=1)
    name = container.container_name
    return generate_container_sas(ACCOUNT, name, KEY, permission=permission, expiry=expiry)


def refusal(status, code, message=""):
    return Fault(code, False, status, code, message, (("x-ms-error-code", code),))
