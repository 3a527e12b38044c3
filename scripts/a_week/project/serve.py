"""serve.py LOCATION: start as a service would, with or without the network."""

import sys

from weights import load

import cas_manifest as cas

load(cas.local_path(sys.argv[1], "prod/model", offline="if needed"))
