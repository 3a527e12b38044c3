"""The name that a class has in its manifests, found without importing pydantic."""

from typing import Any, Generic


def title_of(cls: type[Any]) -> str:
    """The title of a pydantic model."""
    extra = cls.model_config.get("schema_extra")  # 0.4.1 took the title from the JSON schema
    title = (extra.get("title") if isinstance(extra, dict) else None) or cls.model_config.get(
        "title"
    )
    if title:
        return str(title)
    origin: type = getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls
    # Only a `GenericModel`, now another name of `BaseModel`, had its arguments in its name.
    named = any(
        (parent.__module__, parent.__name__) == ("pydantic.main", "BaseModel")
        for base in origin.__mro__
        if Generic in base.__mro__
        for parent in base.__bases__
    )
    return cls.__name__ if named else origin.__name__
