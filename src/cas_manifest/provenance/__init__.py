"""Recording which step, parameters and code made each artifact, as ordinary manifests."""
