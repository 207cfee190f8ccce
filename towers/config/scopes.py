"""Names of variables, and the scopes that hold them."""

EXCLUDE = "!"  # Before a scope.


def names_of(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def in_scopes(name: str, scopes: str | tuple[str, ...]) -> bool:
    """Whole scopes match: `segment` takes `segment/conv1`, but not `segment_aux`.

    The narrowest that holds the name decides. If all that is named lies in exclusions, the rest
    is taken.

    """
    listed = names_of(scopes)
    holding = [scope for scope in listed if f"{name}/".startswith(f"{bare(scope)}/")]
    if not holding:
        excluded = tuple(bare(scope) for scope in listed if scope.startswith(EXCLUDE))
        return bool(excluded) and all(in_scopes(bare(scope), excluded) for scope in listed)
    return not max(holding, key=lambda scope: (len(bare(scope)), len(scope))).startswith(EXCLUDE)


def bare(scope: str) -> str:
    return scope.removeprefix(EXCLUDE).rstrip("/")
