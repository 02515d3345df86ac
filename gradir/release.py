"""Which versions are installed."""

from __future__ import annotations

from importlib import metadata


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def release() -> str:
    """gradir's own version."""
    return installed_version("gradir") or "(not installed)"
