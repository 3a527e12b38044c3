"""The main job, end to end. Run it with `scripts/demo [FOLDER]`."""

import shlex
import shutil
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import cas_manifest as cas
from demo_digits import sweep
from support.s3_server import point_boto3_at, running_s3_server


def train_models(store: cas.Store) -> cas.Ref:
    """Run a pipeline with three models. Gives the one that is left without a tag."""

    # A decorator records each call: Refs arrive unpacked, and results come back as Refs.
    @cas.step(store, output=("train", "test"), cache=True)
    def split(raw, test_size=0.3):
        print("Running split")
        rows = raw.drop_duplicates().reset_index(drop=True)
        return train_test_split(rows, test_size=test_size, random_state=0)

    @cas.step(store, output="sample", cache=True)
    def sample(data, rows):
        print("Running sample")
        return data.sample(rows, random_state=0)

    @cas.step(store, output="model", serializer=cas.Pickled, cache=True)
    def fit(train, test, trees, depth):
        print("Running fit")
        model = RandomForestClassifier(trees, max_depth=depth, random_state=0)
        model.fit(train.drop(columns="target"), train["target"])
        scores = model.predict_proba(test.drop(columns="target"))[:, 1]
        cas.current_run().log(auc=round(roc_auc_score(test["target"], scores), 4))
        return model

    tags = cas.Tags(store)
    train, test = split(tags["data/raw"])
    tags["baseline"] = fit(train, test, trees=3, depth=1)
    tags["prod/model"] = fit(train, test, trees=100, depth=8)
    return fit(sample(train, rows=30), test, trees=3, depth=8)


def change_the_data(store: cas.Store, raw: pd.DataFrame) -> cas.Ref:
    """A new export repeats some rows. The split drops them, so no model has to be trained again."""
    cas.Tags(store)["data/raw"] = cas.Frame.dump(pd.concat([raw, raw.head(5)]), store)
    casm(store, "status")
    before = set(cas.find(store, cas.Run).ids)
    abandoned = train_models(store)
    casm(store, "status", "--check")
    runs = [run for run in cas.find(store, cas.Run) if run.id not in before]
    ran = [run.name for run in runs if "reused" not in run.value]
    check(ran == ["split"] and len(runs) == 5, "of five steps, only the split ran again")
    return abandoned


def predictions(store: cas.Store) -> list[list[float]]:
    features = load_breast_cancer(as_frame=True).data
    with cas.SerializableRegistry(store, [cas.Pickled]).open("prod/model") as model:
        return model.predict_proba(features).tolist()


def ship(store: cas.Store) -> None:
    """Copy one model and its history to an S3 server on this machine, and load it from there."""
    with running_s3_server() as server, tempfile.TemporaryDirectory() as caches:
        point_boto3_at(server.endpoint)
        url = f"s3://{server.new_bucket('demo')}/models"
        remote = cas.open_store(url, create=True, packed=True, cache=Path(caches, "sender"))
        report = cas.copy_closure(store, remote, "prod/model")
        print(f"\nCopied {len(report.copied)} objects ({report.bytes:,} bytes) to {url}.")
        remote = cas.open_store(url, cache=Path(caches, "empty"))
        same = predictions(remote) == predictions(store)
        check(same, "the model from S3, through an empty cache, predicts as the original does")


def prune(store: cas.Store, abandoned: list[cas.Ref]) -> None:
    wanted = set(cas.walk(store, list(cas.Tags(store))))
    unwanted = set(cas.walk(store, abandoned)) - wanted
    report = cas.collect_garbage(store, grace=timedelta(0))
    print(f"\nDeleted {len(report.garbage)} objects ({report.bytes:,} bytes).")
    left = set(cas.find(store, blobs=True).ids)
    check(report.garbage == unwanted and left == wanted, "gc removed exactly the abandoned work")


def main(output: Path) -> None:
    store = cas.open_store(claim(output) / "store", create=True, packed=True)
    raw = load_breast_cancer(as_frame=True).frame
    cas.Tags(store)["data/raw"] = cas.Frame.dump(raw, store)
    abandoned = [train_models(store), *cas.Tags(store).values()]
    casm(store, "lineage", "prod/model")
    casm(store, "impact", "data/raw")
    casm(store, "diff", "baseline", "prod/model")
    casm(store, "du")
    abandoned.append(change_the_data(store, raw))
    ship(store)
    prune(store, abandoned)
    picture = cas.draw(cas.walk(store, "prod/model", "baseline"), output / "lineage.svg")
    print("\nTraining six small networks on handwritten digits.", flush=True)
    sweep(store)
    count = ["--in", "data=digits/data", "--step", "count", "--no-source", "--tag", "digits/count"]
    casm(
        store, "run", *count, "--", "sh", "-c", "cd {data} && wc -l digits.csv && ls images | wc -l"
    )
    browse = shlex.join([str(Path(sys.executable).with_name("casm")), "ui", "-s", store.location])
    print(f"\nStore:   {output / 'store'}\nPicture: {picture}\nTo see it in a browser: {browse}")


def casm(store: cas.Store, *words: str) -> None:
    print(f"\n$ casm {shlex.join(words)}", flush=True)
    command = [sys.executable, "-m", "cas_manifest", "--store", store.location, *words]
    subprocess.run(command, check=True, cwd=Path(__file__).parent)


def check(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"Checked: {claim}.")


def claim(output: Path) -> Path:
    """Clear away an earlier demo's store, and stop at anything else of the same name."""
    store, marker = output / "store", output / "store" / "made-by-the-demo"
    if marker.exists():
        shutil.rmtree(store)
    elif taken := [path for path in (store, output / "lineage.svg") if path.exists()]:
        sys.exit(f"{taken[0]} was not made by the demo. Give it another folder.")
    store.mkdir(parents=True)
    marker.touch()
    return output


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output/demo"))
