"""Writes the rules that a diagnosis suggests, as lines of a TOML recipe."""

Rules = dict[str, dict[str, str | bool]]  # settings by unit name


def as_toml(rules: Rules) -> str:
    return "\n".join(
        "[[rules]]\n" + "".join(f"{key} = {_value(value)}\n" for key, value in {"name": name, **settings}.items())
        for name, settings in rules.items()
    )


def _value(value: str | bool) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    # What a terminal or a page would not show as it is must survive being copied from there.
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08X}" for c in value) + '"'
