"""A store in a bucket."""

from cas_manifest.support.pickles import names_once_in

__getattr__ = names_once_in(__name__)
