"""train.py NAME RATE EPOCHS: fine-tune, with curves and checkpoints in the team's store."""

import sys

from model import fit

from cas_manifest.integrations.lightning import CasLogger

name, rate, epochs = sys.argv[1:]
logger = CasLogger("origin", inputs={"examples": "git:HEAD:examples.bin"}, tag=name)
fit(logger, name, rate, epochs, logger.last_checkpoint())
