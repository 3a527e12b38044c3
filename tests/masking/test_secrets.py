"""No secret reaches a store. Each one here is made up at run time, so that no scanner finds it."""

import base64
import dataclasses
import hashlib
import json
import shlex
import sys
from argparse import Namespace
from pathlib import Path

import pydantic
import pytest
from omegaconf import OmegaConf

from cas_manifest import Json, Ref, walk
from tests.support.artifacts import ids_in
from tests.support.backends import first_then
from tests.support.command import casm
from tests.support.histories import ran, stored_run
from tests.support.projects import PRELUDE, Project


def made_up(length, seed=""):
    data = hashlib.shake_128(seed.encode()).digest(length * 2)
    return "".join(filter(str.isalnum, base64.b64encode(data).decode()))[:length]


SECRET = "-".join(["made", "up", "value"])
SHORT = "hunter" + "2"
RANDOM = made_up(40)
TOKENS = {
    "hugging face": "hf_" + made_up(34),
    "github": "ghp_" + made_up(36),
    "gitlab": "glpat-" + made_up(20),
    "anthropic": "sk-ant-api03-" + made_up(90),
    "aws": "AKIA" + made_up(16).upper(),
    "google": "AIza" + made_up(35),
    "slack": "xoxb-" + "1234567890-" * 2 + made_up(24),
    "stripe": "sk_live_" + made_up(99),
    "pypi": "pypi-" + "AgEIcHlwaS5vcmc" + made_up(80),
    "sendgrid": f"SG.{made_up(22)}.{made_up(43)}",
    "jwt": f"eyJ{made_up(20)}.eyJ{made_up(30)}.{made_up(43)}",
    "private key": f"-----BEGIN {'PRIVATE'} KEY-----\n{made_up(64, 'a')}\n{made_up(64, 'b')}\n",
}
RECORDS = "with cas.record_run(store, 'train') as run: run.tag('run')\n"


def holds(store, secret):
    """Whether it is in an object, read back whole, or in any file, such as a tag or a hint."""
    contents = [path.read_bytes() for path in Path(store.root).rglob("*") if path.is_file()]
    for object_id in ids_in(store):
        with store.open(object_id) as file:
            contents.append(file.read())
    return any(secret.encode() in content for content in contents)


@pytest.fixture(params=first_then("local", "packed"))
def either(request, make_store, tmp_path):
    return Project(tmp_path / "project", make_store(request.param))


@dataclasses.dataclass
class Database:
    pwd: str


class Settings(pydantic.BaseModel):
    secrets: dict[str, str]


NAMES = "wandb_key openai_key pwd pass DB_PASS credentials PGPASSWORD clientSecret api_key_2 hf_pat"
PARAMETERS = [
    *({name: SECRET} for name in NAMES.split()),
    {"secrets": {"wandb": SECRET}},
    {"api_keys": {"a": [{"b": SECRET}]}},
    {"password": {"prod": SECRET}},
    {"password.prod": SECRET},
    {"wandb": {"key": SECRET}},
    {"auth": ("bob", SECRET)},
    {"headers": {"Cookie": f"session={SECRET}"}},
    {"dsn": f"host=db password = {SECRET} user=bob"},
    {"dsn": f"Server=db;Pwd={{a;{SECRET}}};Uid=bob"},
    {"dsn": f"AccountName=a;AccountKey={SECRET}==;EndpointSuffix=b"},
    {"dsn": f"postgres://bob:a/{SECRET}@db/x"},
    {"first": f"the same {SECRET}", "password": SECRET},
    {"by_url": {f"https://bob:{SECRET}@a/": 1}},
    {"config": json.dumps({"secrets": {"wandb": SECRET}})},
    {"database": Database(SECRET)},
    Settings(secrets={"wandb": SECRET}),
    Namespace(wandb_key=SECRET),
    OmegaConf.create({"login": "${secrets.hub}", "secrets": {"hub": SECRET}}),
]


@pytest.mark.parametrize("kind", first_then("local", "packed"))
@pytest.mark.parametrize("params", PARAMETERS, ids=range(len(PARAMETERS)))
def test_a_secret_parameter_is_hidden_with_a_warning(make_store, kind, params):
    store = make_store(kind)
    with pytest.warns(UserWarning, match="hides what looks like a secret in"):
        ran(store, "train", 1, params)
    assert holds(store, "<hidden>") and not holds(store, SECRET)


@pytest.mark.parametrize("form", TOKENS)
def test_a_token_is_hidden_under_any_name_and_in_metrics(local, form):
    ran(local, "train", 1, {"note": TOKENS[form]}, {"reply": f"bad: {TOKENS[form]}"})
    assert not holds(local, TOKENS[form].strip()[-16:])


@pytest.mark.filterwarnings("error:The record hides")
def test_ordinary_parameters_and_metrics_are_kept(local, tmp_path):
    params = {
        "key": "customer_id",
        "keys": ["a", "b"],
        "token": "tokenization",
        "tokens": ["password", "reset_my_password"],
        "tokens_per_batch": 65536,
        "max_tokens": 4096,
        "pad_token": "endofsequence_1",
        "image_token": "image_placeholder",
        "sort_key": "created_at_2024_utc",
        "cache_key": RANDOM,
        "layer_key": "encoder.layer.11.attention.output",
        "pass_rate": 0.5,
        "pass": 2,
        "forward_pass": "fused",
        "bypass": "residual",
        "author": "Ada Lovelace",
        "auth": "basic",
        "use_auth_token": True,
        "secret_name": "prod/database",
        "password_file": "/run/password",
        "credentials": "service-account.json",
        "pwd": str(tmp_path),
        "commit": hashlib.sha1().hexdigest(),
        "protein": "AKIA" + "LMNPQRSTVW" * 6,
        "prompt": "The password: a word that you keep secret. Mail http://a:80/b@c",
    }
    metrics = {"pass": 12000, "auth": {"accuracy": 0.9, "rows": 50000}}
    run = stored_run(local, ran(local, "train", 1, params, metrics))
    assert (run["params"], run["metrics"]) == (params, metrics)


def test_a_ref_under_a_secret_name_stays_an_edge(local):
    vault = Ref(Json.dump("sealed", local))
    output = ran(local, "train", 1, {"secrets": {"vault": vault}})
    assert vault.hash_str in set(walk(local, [output]))


def test_hidden_keys_of_a_dict_stay_apart(local):
    output = ran(local, "train", 1, {"quota": {TOKENS["github"]: 1, TOKENS["google"]: 2}})
    assert stored_run(local, output)["params"] == {"quota": {"<hidden>": 1, "<hidden> (2)": 2}}


@pytest.mark.parametrize(
    "line",
    [
        "-H 'X-API-Key: @'",
        "-H 'Cookie: a=b; session=@'",
        "-H 'Authorization: Key a @'",
        "'Server=db;Password=two @;Uid=bob'",
        "--auth bob @",
        "-u bob:@",
        "-ubob:@",
        "--user=bob:@",
        "--wandb-key @",
        "--db-pass 'two @'",
        "wandb.key=@",
        "+secrets.hub=@",
        "auth=[bob,@]",
        "wandb login @",
        "mysql -h db -p@",
        "docker login -u bob -p @",
        "sshpass -p @ ssh",
        """sh -c 'curl -u "bob:@" -H "X-Auth-Token: @" a | b --wandb-key @'""",
    ],
)
def test_a_secret_in_a_command_is_hidden_with_a_warning(either, line, monkeypatch):
    monkeypatch.chdir(either.folder)
    words = shlex.split(line.replace("@", SECRET))
    said = casm("run", "--", "true", *words, store=either.store).stderr
    assert "secret in command" in said and SECRET not in said
    assert holds(either.store, "<hidden>") and not holds(either.store, SECRET)


@pytest.mark.parametrize("name", ["DB_PASS", "MYSQL_PWD", "HUB_CREDENTIALS", "ACME_KEY"])
def test_a_variable_that_the_shell_expanded_is_hidden(local, monkeypatch, name):
    monkeypatch.setenv(name, SHORT)
    casm("run", "--param", f"login={SHORT}", "--", "true", "-x", f"bob/{SHORT}", store=local)
    assert not holds(local, SHORT)


def test_ordinary_commands_are_kept(local, monkeypatch):
    monkeypatch.setenv("SORT_KEY", "created_at_utc")
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    line = "true -u 1000:1001 -u http://a -pass 1 --key id --token the --sort-key created_at_utc"
    words = [
        *line.split(),
        "--no-auth",
        "in.csv",
        "postgres://db/x",
        "-p",
        "80:80",
        str(Path.cwd()),
    ]
    casm("run", "--tag", "run", "--", *words, store=local)
    assert stored_run(local, "run")["params"]["command"] == words


@pytest.mark.parametrize("word", ["test", "postgres"])
def test_a_plain_word_in_a_variable_changes_no_name_and_no_cache_hit(project, word):
    project.variables["DB_PASSWORD"] = word
    words = ["run", "--cache", "--tag", "run", "--param", f"{word}=1", "--param", "split=test"]
    assert project.casm(*words, "--", "echo", "ran").stdout.startswith("ran")
    assert "ran\n" not in project.casm(*words, "--", "echo", "ran").stdout
    assert {word: 1, "split": "test"}.items() <= stored_run(project.store, "run")["params"].items()


def test_the_arguments_of_a_script_are_hidden_with_a_warning(either):
    either.script("""
        with cas.record_run(store, "train", {"password": sys.argv[1]}) as run:
            os.environ["LATE_TOKEN"] = sys.argv[2]
    """)
    said = either.python("train.py", SECRET, SHORT).stderr
    assert "secret in the script's arguments" in said
    assert not holds(either.store, SECRET) and not holds(either.store, SHORT)


def test_a_remote_and_a_reference_keep_no_secret(project):
    project.write({"a.txt": ""}).commit()
    project.git("remote", "add", "origin", f"https://example.com/{TOKENS['github']}/code.git")
    project.casm("run", "--", "true")
    project.casm("run", "--ref", f"a=s3://bob:{SECRET}@bucket/a", "--", "true", code=1)
    assert not holds(project.store, TOKENS["github"]) and not holds(project.store, SECRET)


LEAKS = {f"{form}.txt": f"x = '''{token}'''" for form, token in TOKENS.items()} | {
    "requirements.txt": f"--extra-index-url https://bob:{SECRET}@example.com/simple",
    "constraints.txt": f"-i https://{RANDOM}@example.com/simple",
    "a.ipynb": json.dumps({"source": ["import os\n", f"%env WANDB_API_KEY={SECRET}\n"]}),
    "b.ipynb": json.dumps({"source": [f'os.environ["WANDB_API_KEY"] = "{SECRET}"\n']}),
    "login.py": f"wandb.login(key='{hashlib.sha1().hexdigest()}')",
    "typed.py": f"db_password: str = '{SHORT}'",
    "job.sh": f"export HF_TOKEN={SECRET}",
    "fetch.sh": f"curl -u bob:{SHORT} -O example.com",
    "config.yaml": f"db:\n  password: {SHORT}\n",
}
HARMLESS = {
    "pip.txt": "-i https://${USER}:${PASSWORD}@example.com https://user:password@example.com",
    "code.py": """
        password = os.environ["DB_PASSWORD"]
        os.environ["HF_TOKEN"] = token
        connect(f"postgres://{user}:{password}@db", api_key=api_key2, token=self.oauth2_token)
        PrivateKey = backend.x25519.PrivateKey
        page = "/profile?key=name"
        API_KEY = "your-api-key"
        cache_key = "0cc175b9c0f1b6a831c399e269772661"
    """,
    "run.sh": "export HF_TOKEN=$(cat token)\ndocker run -u 1000:1000 -e PASSWORD=$PASSWORD a",
    "allowed.py": f"x = 'ghp_{made_up(36, 'allowed')}'  # pragma: allowlist secret",
}


def test_source_that_holds_a_secret_is_left_out_and_listed(either):
    either.write(LEAKS | HARMLESS).commit()
    said = either.casm("run", "--tag", "run", "--", "true").stderr
    assert "a.ipynb" in said and "holds a secret" in said
    gaps = stored_run(either.store, "run")["source_gaps"]
    assert set(gaps) == set(LEAKS) and set(either.source("run")) == set(HARMLESS)
    assert gaps["config.yaml"] == "holds a secret in line 2"
    assert not any(holds(either.store, secret) for secret in (SECRET, SHORT, made_up(16)))


def test_modules_that_hold_a_secret_are_left_out(either, tmp_path):
    (tmp_path / "outside.py").write_text(f"HUB = {TOKENS['hugging face']!r}")
    either.write({"late.py": f"HUB = {TOKENS['github']!r}", "words.py": f"WORD = {SECRET!r}"})
    either.script("""
        sys.path.append(os.path.dirname(os.getcwd()))
        import outside, words
        with cas.record_run(store, "train", {"password": words.WORD}) as run:
            import late
            run.tag("run")
    """).python()
    gaps = stored_run(either.store, "run")["source_gaps"]
    assert set(gaps) == {".outside/outside.py", "late.py", "words.py"}
    assert not holds(either.store, made_up(16)) and not holds(either.store, SECRET)


@pytest.mark.slow
def test_the_lines_of_a_notebook_are_masked(either, tmp_path):
    cells = [
        f"hub = {TOKENS['hugging face']!r}; rate = 0.25",
        f"%env WANDB_API_KEY='{SECRET}'",
        f"%%time\n%env OTHER_TOKEN {SHORT}",
        f"os.environ['HF_TOKEN'] = '{RANDOM}'; del os.environ['HF_TOKEN']; 1 / 0",
    ]
    driver = "import json, sys, IPython\nshell = IPython.InteractiveShell.instance()\n"
    driver += "for cell in json.load(open('cells')): shell.run_cell(cell, store_history=True)"
    either.write({"cells": json.dumps([PRELUDE, *cells, RECORDS])})
    said = either.python("-c", driver, IPYTHONDIR=str(tmp_path / "ipython")).stderr
    text = either.source("run")["notebook_cells.py"]
    assert "hub = '<hidden>'; rate = 0.25" in text and compile(text, "cells", "exec")
    assert "notebook_cells.py" in stored_run(either.store, "run")["source_gaps"]
    assert "notebook_cells.py" in said
    assert not any(holds(either.store, secret) for secret in (SECRET, SHORT, made_up(16)))


def test_plain_source_is_scanned_without_importing_the_library(project):
    project.script(RECORDS + "assert 'detect_secrets' not in sys.modules").python()


def test_clean_source_is_scanned_once_and_again_when_it_changes(project):
    script = RECORDS + "print('detect_secrets' in sys.modules)\n"
    project.script(f"{script}checksum = {RANDOM!r}")
    assert [project.python().stdout for _ in range(2)] == ["True\n", "False\n"]
    project.script(f"{script}checksum = {TOKENS['github']!r}")
    assert all("holds a secret" in project.python().stderr for _ in range(2))
    assert not holds(project.store, TOKENS["github"])


def test_scanning_leaves_warnings_and_logging_as_they_were(project):
    project.script(f"""
        import logging, warnings
        logging.basicConfig(level="INFO")
        with cas.record_run(store, "train", dict(run={RANDOM!r})):
            assert "detect_secrets" in sys.modules
        warnings.warn("own warning")
        logging.info("own log")
    """)
    said = project.python().stderr
    assert "own warning" in said and "INFO:root:own log" in said and "py.warnings" not in said


def test_a_secret_that_source_names_is_hidden_in_parameters_too(project):
    project.script(f"""
        DB_PASSWORD = {SHORT!r}
        with cas.record_run(store, "train", dict(login=DB_PASSWORD)): pass
    """).python()
    assert not holds(project.store, SHORT)


def test_a_cached_function_runs_again_when_only_a_secret_differs(either):
    for number, runs in enumerate([True, False, True, True]):
        in_source, given = f"ghp_{made_up(36, str(number > 2))}", f"{SECRET}{number > 1}"
        either.script(f"""
            @cas.step(store, cache=True)
            def train(password):
                print("ran")
                return len(password + {in_source!r})
            train(sys.argv[1])
        """)
        assert ("ran" in either.python("train.py", given).stdout) == runs
        assert not holds(either.store, in_source) and not holds(either.store, SECRET)


def test_a_cached_command_runs_again_when_only_a_secret_differs(either):
    for number, runs in enumerate([True, False, True, True]):
        in_source, given = f"ghp_{made_up(36, str(number > 2))}", f"--pwd={SECRET}{number > 1}"
        either.write({"job.sh": f"echo ran # {in_source}"})
        assert (
            "ran\n" in either.casm("run", "--cache", "--", "sh", "job.sh", given).stdout
        ) == runs
        assert not holds(either.store, in_source) and not holds(either.store, SECRET)


def test_a_result_whose_metrics_were_masked_is_not_reused(project):
    written = json.dumps({"reply": TOKENS["github"]})
    project.write({"job.sh": f"echo '{written}' > m.json"})
    for _ in range(2):
        project.casm("run", "--cache", "--metrics", "m.json", "--", "sh", "job.sh")
        assert (project.folder / "m.json").read_text().strip() == written
    assert not holds(project.store, TOKENS["github"])


def test_the_cache_keeps_no_secret_in_the_name_of_a_file(project):
    project.script("""
        @cas.step(store, cache=True)
        def train(password):
            return os.path.exists(f"{password}.txt")
        print(train(sys.argv[1]).hash_str)
    """)
    before = project.python("train.py", SECRET).stdout
    assert project.write({f"{SECRET}.txt": ""}).python("train.py", SECRET).stdout != before
    assert not holds(project.store, SECRET)


def test_redo_names_the_source_and_the_value_that_it_lacks(project):
    project.write({"job.py": f"open('out', 'w').write('1')  # {TOKENS['github']}"})
    project.casm("run", "--out", "out=out", "--tag", "a", "--", sys.executable, "job.py")
    said = project.casm("redo", "a", "--yes", code=1).stderr
    assert "lacks job.py (holds a secret in line 1)" in said
    assert "lacks job.py" in project.casm("redo", "a", "--latest", "--yes").stderr
    project.casm("run", "--tag", "b", "--", "true", "--wandb-key", SECRET)
    assert "a secret in its command" in project.casm("redo", "b", "--yes", code=1).stdout
