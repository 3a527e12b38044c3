import os
import subprocess

import pytest

from tests.support.browsers import program

KINDS = {
    "P-256": "-algorithm EC -pkeyopt ec_paramgen_curve:P-256",
    "P-384": "-algorithm EC -pkeyopt ec_paramgen_curve:P-384",
    "P-521": "-algorithm EC -pkeyopt ec_paramgen_curve:P-521",
    "RSA": "-algorithm RSA",
    "Ed25519": "-algorithm ed25519",
    "secp256k1": "-algorithm EC -pkeyopt ec_paramgen_curve:secp256k1",
    "RSA-1024": "-algorithm RSA -pkeyopt rsa_keygen_bits:1024",
}


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    for variable in ("CASM_KEY_PASSWORD", "COSIGN_PASSWORD"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def openssl():
    return lambda words: subprocess.run(
        [program("openssl"), *words.split()], check=True, capture_output=True
    )


@pytest.fixture
def make_key(openssl):
    """Writes NAME.key and NAME.pub."""

    def make(name="me", kind="P-256"):
        openssl(f"genpkey {KINDS[kind]} -out {name}.key")
        openssl(f"pkey -in {name}.key -pubout -out {name}.pub")

    make()
    return make


@pytest.fixture
def outside(tmp_path):
    """Runs a line of shell as an outsider would, who has no store and no cached trust roots."""

    def run(line, **variables):
        variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)} | variables
        return subprocess.run(["bash", "-c", line], env=variables, capture_output=True, text=True)

    return run
