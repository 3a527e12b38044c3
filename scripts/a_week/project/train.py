"""train.py TAG RATE EPOCHS: fine-tune, from the last checkpoint if there is one."""

import os
import sys

from model import build, examples, one_epoch

import cas_manifest as cas

tag, rate, epochs = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
store = cas.open_store(os.environ["CASM_STORE"])
tags, last = cas.Tags(store), f"checkpoints/{tag}"

with cas.record_run(store, "fine-tune", params={"rate": rate, "epochs": epochs}) as run:
    model, data, done = build(), examples(run.load("images", "data/images")), 0
    if last in tags:
        model.load_state_dict(run.load("start", last))
        done = cas.run_of(store, last).metrics["epoch"]
    for epoch in range(done + 1, epochs + 1):
        run.log(epoch=epoch, accuracy=one_epoch(model, data, rate))
        if epoch < epochs:
            run.checkpoint("state", model.state_dict(), tag=last)
        print("epoch", epoch, flush=True)
    run.save("model", model.state_dict(), tag=tag)
tags.pop(last, None)
