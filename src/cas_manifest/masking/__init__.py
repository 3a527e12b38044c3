"""Finding passwords and tokens in text, and hiding them before it is stored."""
