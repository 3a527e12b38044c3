"""`python -m cas_manifest` is `casm`."""

from cas_manifest.cli.app import main

main()
