"""Names of variables, and the scopes that hold them."""


def names_of(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def in_scopes(name: str, scopes: str | tuple[str, ...]) -> bool:
    """Whole scopes match: `segment` takes `segment/conv1`, but not `segment_aux`."""
    return any(f"{name}/".startswith(f"{scope.rstrip('/')}/") for scope in names_of(scopes))
