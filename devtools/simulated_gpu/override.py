"""How the simulation replaces parts of torch and Triton."""


def override(owner: object, **members: object) -> None:
    """Sets attributes of a module, a class or an object, for the rest of the process."""
    for name, member in members.items():
        setattr(owner, name, member)
