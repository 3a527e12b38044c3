"""The week with cas-manifest, and the work for which the other tools have no counterpart."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from selenium.webdriver import Chrome

from a_week.past import CHAMPION, OLD_RUNS
from a_week.story import MODEL, Week
from a_week.team import digest, expect

_NO_SERVER = "http://127.0.0.1:1"
_LICENCE = "license=CC-BY-4.0"
_INSTALLED = (
    "import cas_manifest, importlib.metadata as installed, sys; "
    "assert cas_manifest.__file__.startswith(sys.prefix), cas_manifest.__file__; "
    "print(installed.distribution('cas-manifest').read_text('direct_url.json'))"
)


class WithCasm(Week):
    trainer = "train.py"
    rows_of_runs = "tbody tr"

    def move_in(self) -> None:
        """Import into a clone that has no data, so that all of it comes from DVC's remote."""
        team, run = self.team, self.run
        team.clone("ann")
        source = json.loads(run(f'python -c "{_INSTALLED}"'))["url"]
        expect(source.endswith(".whl"), f"cas_manifest is from {source}, and not from a wheel.")
        with team.doing("Import from DVC and MLflow, and push"):
            run("casm import dvc --all-commits")
            run(f"casm init --project --remote origin={self.bucket}/team")
            run("git add --all")
            run("git commit --quiet --message 'Move to casm'")
            run(f"casm note git:HEAD:images {_LICENCE}")
            run("git push --quiet")
            run("casm push --all-commits")
            run(f"casm import mlflow {os.environ['MLFLOW_TRACKING_URI']} --store origin")
        team.commits[run("git rev-parse HEAD").strip()] = [*team.commits.values()][-1]
        runs = json.loads(run("casm runs 'mlflow/*' --store origin --json"))
        losses = {row["step"].split("/", 2)[2]: row["metrics"]["loss"] for row in runs}
        expect(losses == {name: curve[-1] for name, curve in OLD_RUNS.items()}, f"Runs: {losses}")
        weights = run("casm cat models/stripes/champion:weights.txt --store origin")
        expect(weights == CHAMPION, f"MLflow's champion came as {weights!r}.")

    def pull(self) -> None:
        self.run("casm pull")

    def version(self, path: str) -> None:
        self.run(f"casm add {path}")
        self.run("casm push")

    def count_sales(self, commit: str) -> int:
        return int(self.run(f"python query.py git:{commit}:sales.csv"))

    def run_scripts(self) -> str:
        said = self.run("casm run --watch --cache -- python prepare.py")
        # DuckDB looks for its output before it writes, which without --out costs one more run.
        return said + self.run("casm run --watch --cache --out o=totals.csv -- python totals.py")

    def share_results(self) -> None:
        self.version("examples.bin totals.csv")

    def version_model(self) -> None:
        self.run(f"casm copy {MODEL} --from origin")
        self.run(f"casm get {MODEL} model.safetensors --force")
        self.version("model.safetensors")

    def approve(self, version: str) -> None:
        """The first images have a licence, which came with the clone. The new ones have none."""
        team, run, model = self.team, self.run, f"git:{version}:model.safetensors"
        run("casm status --check")
        gate = f"casm lineage {model} --require {_LICENCE}"
        with team.doing("Gate on licences, three times"):
            if version != "v1":
                expect("images" in run(gate, 1), "The gate did not name the images.")
                run(f"casm note git:HEAD:images {_LICENCE}")
                run("casm push")
            run(gate)
        key = Ed25519PrivateKey.generate()
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        (team.home / f"{version}.key").write_bytes(private)
        (team.home / f"{version}.pub").write_bytes(public)
        verify = f"casm attest --store origin --verify ../{version}.intoto.json"
        with team.doing("Attest and verify, twice"):
            run(f"casm attest {model} --key ../{version}.key -o ../{version}.intoto.json")
            run(f"{verify} --key ../{version}.pub {model}")
        if version != "v1":
            run(f"{verify} --key ../v1.pub {model}", 1)
            run(f"{verify} --key ../{version}.pub git:v1:model.safetensors", 1)

    def ship(self, version: str) -> str:
        self.run(f"casm tag prod/model git:{version}:model.safetensors --store origin")
        serving = f"--to {self.bucket}/serving --create --packed"
        self.run(f"casm copy prod/model --from origin {serving} --without inputs")
        return self._serve()

    def _serve(self, **variables: str) -> str:
        cache = str(self.team.home / "service")
        return self.run(f"python serve.py {self.bucket}/serving", CASM_CACHE_DIR=cache, **variables)

    @contextmanager
    def serving_runs(self) -> Iterator[str]:
        with self.team.start("casm ui --store origin") as server:
            try:
                assert server.stdout is not None
                found = (re.search(r"(http://\S+/)(\?token=\S+)", line) for line in server.stdout)
                expect(address := next(filter(None, found), None), "casm ui gave no address.")
                yield f"{address[1]}runs{address[2]}"
            finally:
                server.kill()

    def open_curves(self, browser: Chrome) -> None:
        browser.find_element("id", "all").click()
        browser.find_element("id", "compare").click()

    def move_image(self, old: str, new: str) -> None:
        self.run(f"casm edit images --move {old}={new}")
        self.run("casm checkout")
        self.run("casm push")

    def prune(self) -> None:
        tags = json.loads(self.run("casm tag --store origin --json"))
        for tag in tags:
            if tag.startswith(("checkpoints/", "sweep/")):
                self.run(f"casm tag {tag} --delete --store origin")
        for store in ("", "--store origin"):
            expect("Forgot 1 " in self.run(f"casm forget --yes {store}"), "One version should go.")
            self.run(f"casm gc --grace 0 --yes {store}")

    def data_at(self, commit: str) -> dict[str, str]:
        team = self.team
        if "casm.lock" in self.run(f"git ls-tree {commit}"):
            self.run(f"git checkout --quiet {commit}")
            self.pull()
            return team.data()
        # A commit from DVC's time has no lock, so its data is fetched by name.
        places = {name: team.home / f"{commit}-{name}" for name in team.commits[commit]}
        for name, place in places.items():
            self.run(f"casm get git:{commit}:{name} {place} --store origin")
        return {name: digest(place) for name, place in places.items()}

    def work(self) -> None:
        super().work()
        team, run = self.team, self.run
        # The cache knows a store by its server too, so the network goes by way of a dead proxy.
        offline = {"HTTP_PROXY": _NO_SERVER, "http_proxy": _NO_SERVER}
        restarted = self._serve(**offline, NO_PROXY="", no_proxy="")
        expect(restarted.endswith(self.served[-1]) and "as it was" in restarted, restarted)

        # This comes last, because no commit that holds the file can be checked out afterwards.
        team.folder = team.home / "bob"
        erase = "casm erase git:HEAD:images/0/8.ppm --reason 'a request' --yes"
        with team.doing("Erase one file from the clone and S3"):
            run(erase)
            report = run(f"{erase} --store origin")
        expect("prod/model" in report, "The erase did not name the model.")
        expect("a request" in run("casm put images", 1), "A put brought the file back.")
        run(f"casm lineage {MODEL} git:HEAD:totals.csv --output ../lineage.html")
        run("casm verify --store origin")
