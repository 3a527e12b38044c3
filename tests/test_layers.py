"""What import-linter cannot see: the use of an attribute."""

import ast
from pathlib import Path

import cas_manifest

SOURCE = Path(cas_manifest.__file__).parent


def users_of(*attributes):
    return {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        if any(f".{name}" in path.read_text() for name in attributes)  # Parsing is slow.
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in attributes
        # The keys of notes and of MLflow's tags are users' words, and no places in a store.
        if ast.unparse(node) not in ("note.key", "mlflow_tag.key")
    }


def test_only_stores_see_a_backend_or_a_key():
    assert {path.partition("/")[0] for path in users_of("backend", "key")} == {"store", "backends"}


def test_only_a_transaction_syncs_a_store():
    assert users_of("sync") == {
        "store/claims.py",
        "store/operation.py",
        "support/disk.py",
    }  # `os.sync`
