"""The main job, end to end. Run it with `scripts/demo`."""

import io
import pickle
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

import cas_manifest as cas
from support.s3_server import point_boto3_at, running_s3_server


class Table(cas.Serializable[pd.DataFrame]):
    path: cas.Ref

    @classmethod
    def pack(cls, inst, fs):
        return cls(path=cas.Ref(fs.put(io.BytesIO(inst.to_parquet()), "parquet")))

    def unpack(self, fs):
        return pd.read_parquet(fs.get(self.path).abspath)


class Model(cas.Registerable):
    weights: cas.Ref
    trained_on: cas.Ref


def check(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"Checked: {claim}.")


def main(output: Path) -> None:
    shutil.rmtree(output, ignore_errors=True)
    store = cas.open_store(output / "store", create=True)
    frame = load_breast_cancer(as_frame=True).frame
    features = frame.drop(columns="target")

    def train(estimator, rows: pd.DataFrame) -> str:
        estimator.fit(rows.drop(columns="target"), rows["target"])
        weights = cas.Ref(store.put(io.BytesIO(pickle.dumps(estimator))))
        return (
            Model(weights=weights, trained_on=cas.Ref(Table.dump(rows, store))).self_dump(store).id
        )

    forest = RandomForestClassifier(random_state=0)
    cas.Tags(store)["prod/model"] = train(forest, frame)
    cas.Tags(store)["baseline"] = train(DecisionTreeClassifier(random_state=0), frame)
    abandoned = set(cas.walk(store, train(DecisionTreeClassifier(random_state=0), frame[:60])))
    lineage = ["lineage", "prod/model", "baseline", "--store", store.location]
    subprocess.run([sys.executable, "-m", "cas_manifest", *lineage], check=True)

    with running_s3_server() as server:
        point_boto3_at(server.endpoint)
        url = f"s3://{server.new_bucket('demo')}/models"
        remote = cas.open_store(url, create=True, cache=output / "cache")
        cas.copy_closure(store, remote, "prod/model")
        remote = cas.open_store(url, cache=output / "empty-cache")
        with remote.open(cas.Registry(remote, [Model]).load("prod/model").weights) as stream:
            same = (pickle.load(stream).predict(features) == forest.predict(features)).all()
        check(same, "the model from S3 predicts as the original does")

    report = cas.collect_garbage(store, grace=timedelta(0))
    check(report.garbage == abandoned, "gc removed exactly the abandoned work")
    print(f"Picture: {cas.draw(cas.walk(store, 'prod/model', 'baseline'), output / 'lineage.svg')}")


if __name__ == "__main__":
    main(Path("output/demo"))
