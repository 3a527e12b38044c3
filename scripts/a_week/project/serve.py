"""serve.py LOCATION: start as a service would, and print the id of the weights."""

import hashlib
import sys

from model import build
from safetensors.torch import load_file

import cas_manifest as cas

path = cas.local_path(sys.argv[1], "prod/model", offline="if needed")
build().load_state_dict(load_file(path))
print(hashlib.sha256(path.read_bytes()).hexdigest())
