"""Steps that other programs carry out: recording them, and running them again."""
