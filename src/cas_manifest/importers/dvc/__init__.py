"""`casm import dvc`: reading what DVC 2 and 3 have written, without DVC."""
