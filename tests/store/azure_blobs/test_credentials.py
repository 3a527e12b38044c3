"""Finding an Azure account and its credentials, and keeping those out of everything."""

import base64
import json
import logging
import pickle
import re
import ssl
import sys
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs

import pytest
import trustme

from cas_manifest import Tags, collect_garbage, open_store
from cas_manifest.backends.azure.account import Account
from cas_manifest.config import Config
from cas_manifest.errors import AccessDeniedError, CasError, InvalidInputError, StoreError
from cas_manifest.masking.secrets import Secrets
from support import fault_proxy
from support.azure_server import ACCOUNT, KEY, connection_string, running_azurite
from tests.support.artifacts import blob, item
from tests.support.azurite import CONNECTION, refusal, sas_for, url_of

SIGNATURE = "dummyDUMMY0123456789dummyDUMMY0123456789abc%3D"


@pytest.fixture
def use(monkeypatch):
    """Replaces the connection string with other `AZURE_STORAGE_` variables."""

    def use(**variables):
        monkeypatch.delenv(CONNECTION)
        for name, value in variables.items():
            monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)

    return use


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", ["KEY", "ACCOUNT_KEY", "SAS_TOKEN", "?SAS_TOKEN", "CONNECTION_STRING"]
)
def test_each_credential_works_and_stays_secret(container, proxy, use, way, caplog):
    caplog.set_level(logging.DEBUG)
    token = sas_for(container)
    value = {
        "SAS_TOKEN": token,
        "?SAS_TOKEN": f"?{token}",
        "CONNECTION_STRING": connection_string(proxy.endpoint, f"SharedAccessSignature={token}"),
    }.get(way, KEY)
    use(ACCOUNT=ACCOUNT, SERVICE_ENDPOINT=f"{proxy.endpoint}/{ACCOUNT}", **{way.lstrip("?"): value})
    store = open_store(url_of(container), create=True)
    Tags(store)["model"] = model = item(store, "model")
    pickled = pickle.dumps(store)
    assert Tags(pickle.loads(pickled))["model"].hash_str == model
    shown = [str(pickled), repr(store), store.identity]
    for fault in (fault_proxy.CUT, refusal(403, "AuthenticationFailed", f"{token} {KEY}")):
        proxy.rule = lambda _, fault=fault: fault
        with pytest.raises(CasError) as caught:
            store.backend.read("ab/cd")
        shown += traceback.format_exception(caught.value)
    assert not any(secret in "".join(shown) for secret in (KEY[:20], "sig="))
    assert container.container_name in caplog.text
    assert (KEY[:20] in caplog.text, re.findall(r"sig=[\w%/+]", caplog.text)) == (False, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("permission", "lacking"), [("l", "r"), ("r", "l"), ("rl", "w"), ("rlw", "d")]
)
def test_a_missing_right_is_named(azure, container, proxy, use, permission, lacking):
    Tags(azure)["old"] = item(azure, "old")
    use(SERVICE_ENDPOINT=f"{proxy.endpoint}/{ACCOUNT}", SAS_TOKEN=sas_for(container, permission))
    with pytest.raises(AccessDeniedError, match=f"`{lacking}` in a SAS token"):
        store = open_store(azure.location)
        assert list(Tags(store)) == ["old"]
        Tags(store)["new"] = item(store, "new")
        collect_garbage(store)
    assert azure.guard.holder() is None


@pytest.mark.parametrize(
    ("variables", "endpoint"),
    [
        (
            {"CONNECTION_STRING": "UseDevelopmentStorage=true"},
            "http://127.0.0.1:10000/devstoreaccount1",
        ),
        (
            {"CONNECTION_STRING": f"AccountName=team;AccountKey={KEY}"},
            "https://team.blob.core.windows.net",
        ),
        ({"ACCOUNT": "team", "KEY": KEY}, "https://team.blob.core.windows.net"),
    ],
)
def test_the_endpoint_follows_from_the_variables(use, variables, endpoint):
    use(**variables)
    assert Account("models", None).endpoint == endpoint  # This sends no request.


@pytest.mark.parametrize("way", ["CONNECTION_STRING", "SAS_TOKEN", "KEY"])
def test_one_accounts_secrets_do_not_go_to_another(use, way):
    own = {"CONNECTION_STRING": connection_string("http://127.0.0.1:1"), "KEY": KEY}
    use(SERVICE_ENDPOINT=f"http://127.0.0.1:1/{ACCOUNT}", **{way: own.get(way, "sv=1&sig=x")})
    with pytest.raises(AccessDeniedError, match="No key or SAS token is set for that"):
        open_store("az://models/store", endpoint="http://127.0.0.1:1/other")


def test_the_users_s3_server_is_not_trusted_with_azures_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := "https://127.0.0.1:1")
    remotes = {name: {"location": f"{name}://data", "endpoint": endpoint} for name in ("s3", "az")}
    config = Config.checked(tmp_path, {"name": "p", "remotes": remotes}, "casm.toml")
    assert config.place("s3").location == "s3://data"
    with pytest.raises(InvalidInputError, match="not accepted"):
        config.place("az")


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "needs a storage account"),
        ({"CONNECTION_STRING": f"nonsense {SIGNATURE}"}, "malformed"),
        ({"CONNECTION_STRING": f"AccountKey={SIGNATURE}"}, "malformed"),
        (
            {"CONNECTION_STRING": connection_string("http://127.0.0.1:1", "AccountKey=x")},
            "no usable",
        ),
        ({"ACCOUNT": f"127.0.0.1:1/{SIGNATURE}", "KEY": KEY}, "an account's name"),
    ],
)
def test_bad_variables_are_named_and_not_quoted(use, variables, words):
    use(**variables)
    with pytest.raises(CasError, match=words) as caught:
        open_store("az://models/store")
    assert SIGNATURE not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("location", "options", "words"),
    [
        (f"az://models/p?sv=1&sig={SIGNATURE}", {}, "no query"),
        (f"az://models?sv=1&sig={SIGNATURE}", {}, "container's name"),
        ("az://models@team.dfs.core.windows.net/p", {}, "AZURE_STORAGE_ACCOUNT"),
        ("az://models//p", {}, "two slashes"),
        ("az://models/p.", {}, "ends in a dot"),
        ("az:/models/p", {}, "az://container/prefix"),
        ("az://models/p", {"region": "west"}, "for S3, not for Azure"),
        ("gs://models/p", {}, "Google Cloud Storage .* not supported"),
    ],
)
def test_a_bad_location_is_refused_at_once(location, options, words):
    with pytest.raises(InvalidInputError, match=words) as caught:
        open_store(location, create=True, **options)
    assert SIGNATURE not in str(caught.value)


def test_the_missing_extra_is_named(monkeypatch):
    for name in ("backend", "account"):
        monkeypatch.delitem(sys.modules, f"cas_manifest.backends.azure.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "azure.storage.blob", None)
    with pytest.raises(StoreError, match=r"Install cas-manifest\[azure\]"):
        open_store("az://models/store")


@pytest.mark.parametrize(
    ("credential", "secret"),
    [
        (f"AccountKey={KEY}", KEY),
        (f"SharedAccessSignature=sv=2023-11-03&sig={SIGNATURE}&sp=rl", SIGNATURE),
        (f"SharedAccessSignature=sig={SIGNATURE}&sp=rl", SIGNATURE),
    ],
)
def test_a_connection_strings_secret_is_masked_whole_and_alone(monkeypatch, credential, secret):
    text = connection_string("http://127.0.0.1:1", credential)
    monkeypatch.delenv(CONNECTION)
    assert secret[:20] not in "".join(Secrets().in_words(["train", "--connection-string", text]))
    monkeypatch.setenv(CONNECTION, text)
    assert Secrets().in_output(f"using {secret} now") == "using <hidden> now"


class TokenServer(BaseHTTPRequestHandler):
    """Exchanges one federated token for an access token, as Entra ID does."""

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        now = int(time.time())
        claims = {"nbf": now - 60, "iat": now - 60, "exp": now + 3600}
        claims |= {"iss": "https://sts.windows.net/dummy/", "aud": "https://storage.azure.com"}
        parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims, "dummy"))
        token = b".".join(base64.urlsafe_b64encode(part).rstrip(b"=") for part in parts).decode()
        is_known = form["client_assertion"] == ["dummy-federated-token"]
        granted = {"access_token": token, "expires_in": 3600, "token_type": "Bearer"}
        body = json.dumps(granted if is_known else {"error": "invalid_client"}).encode()
        self.send_response(200 if is_known else 400)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.slow
def test_a_workload_identity_signs_in(azurite_program, use, tmp_path, monkeypatch, request):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    issued = authority.issue_cert("127.0.0.1")
    issued.configure_cert(context)
    issued.cert_chain_pems[0].write_to_path(tmp_path / "public.crt")
    issued.private_key_pem.write_to_path(tmp_path / "private.key")
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    tokens = HTTPServer(("127.0.0.1", 0), TokenServer)
    tokens.socket = context.wrap_socket(tokens.socket, server_side=True)
    threading.Thread(target=tokens.serve_forever, daemon=True).start()
    request.addfinalizer(tokens.shutdown)
    (federated := tmp_path / "token").write_text("dummy-federated-token")
    for name, value in {
        "AZURE_TOKEN_CREDENTIALS": "WorkloadIdentityCredential",  # and no other is tried
        "AZURE_AUTHORITY_HOST": f"https://127.0.0.1:{tokens.server_port}",
        "AZURE_TENANT_ID": "dummy",
        "AZURE_CLIENT_ID": "dummy",
        "AZURE_FEDERATED_TOKEN_FILE": federated,
        "REQUESTS_CA_BUNDLE": tmp_path / "authority.pem",
    }.items():
        monkeypatch.setenv(name, str(value))
    with running_azurite(str(tmp_path), certificates=str(tmp_path)) as server:
        use()
        location = url_of(server.new_container())
        store = open_store(location, create=True, endpoint=server.endpoint)
        data = blob(store, b"data")
        assert pickle.loads(pickle.dumps(store)).exists(data)
        federated.write_text("revoked")
        with pytest.raises(AccessDeniedError, match="no usable Azure credentials"):
            open_store(location, endpoint=server.endpoint)
