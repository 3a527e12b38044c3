"""The call that turns another library's value into one that a built-in class stores."""

_SAVE_THE_FILE = "Save its state_dict alone, or write it with torch.save and save that Path"


def conversion_for(value: object) -> str | None:
    """Advice for an error, as a sentence without its end."""
    kind = type(value)
    libraries = {each.__module__.partition(".")[0] for each in kind.__mro__}
    if isinstance(value, dict | list | tuple):
        return _SAVE_THE_FILE if _holds_tensors(value) else None
    if "torch" in libraries:
        return "Call its detach().cpu().numpy()" if hasattr(kind, "numpy") else _SAVE_THE_FILE
    if "pandas" in libraries:
        return "Call its to_frame()" if hasattr(kind, "to_frame") else None
    if "polars" in libraries and kind.__name__ in ("LazyFrame", "Series"):
        return f"Call its {'collect' if hasattr(kind, 'collect') else 'to_frame'}()"
    if hasattr(kind, "to_pandas"):
        return "Call its to_pandas()"
    return "Call numpy.asarray() on it" if hasattr(kind, "__array__") else None


def _holds_tensors(value: object, levels: int = 4) -> bool:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return levels > 0 and any(_holds_tensors(each, levels - 1) for each in items)
    return type(value).__module__.partition(".")[0] == "torch"
