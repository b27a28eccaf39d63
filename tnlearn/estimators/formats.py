"""The version of the format of model files and pickles, and the versions that can be read."""

from typing import Any

VERSION = 3
UNRELEASED = 2
"""No release wrote this format, and none reads it."""


def check_version(source: object, version: Any, newest: int = VERSION) -> None:
    if version not in range(1, newest + 1):
        raise ValueError(
            f"{source} has format version {version!r}, and this tnlearn reads {newest}; upgrade it"
        )
    if version == UNRELEASED:
        raise ValueError(
            f"{source} has format version {version}, which only a development build of tnlearn 1.2.0 wrote "
            "and no release reads; fit the model again"
        )
