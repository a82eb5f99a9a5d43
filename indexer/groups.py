"""How group values are spelled and compared."""


def group_name(value: object) -> str | None:
    """The text of one value, without stray spaces; None if the group is unknown."""
    if value is None or value != value:  # NaN differs from itself
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return " ".join(str(value).split()) or None


def group_key(value: object) -> str | None:
    """What two spellings of one group share."""
    name = group_name(value)
    return name and name.casefold()
