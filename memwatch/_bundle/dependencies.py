"""memwatch's declared dependencies, less torch. As a script, it lists them for pip."""

import re
from collections.abc import Iterator
from importlib.metadata import Distribution, PackageNotFoundError, distribution

from memwatch._errors import MemwatchError


def _requirements(of: Distribution) -> Iterator[tuple[str, str]]:
    for requirement in of.requires or ():
        name = re.split(r"[^\w.-]", requirement)[0]
        if name != "torch" and not re.search(r";.*\bextra\b", requirement):
            yield name, requirement


def installed_dependencies() -> list[Distribution]:
    """memwatch's own distribution first, then those that it needs at any remove."""
    found: dict[str, Distribution] = {}
    wanted = [("memwatch", "memwatch")]
    for name, requirement in wanted:  # which grows
        try:
            each = distribution(name)
        except PackageNotFoundError:
            if ";" in requirement:  # it is for another platform or Python
                continue
            raise MemwatchError(
                f"A bundle needs {name}, which is not installed. Install it with pip."
            ) from None
        if found.setdefault(each.name, each) is each:
            wanted += _requirements(each)
    return list(found.values())


if __name__ == "__main__":
    print(*(requirement for _, requirement in _requirements(distribution("memwatch"))), sep="\n")
