"""Put files on the disk so that they are there whole or not at all, even after a power cut."""

import errno
import os
import shutil
import uuid
from pathlib import Path


def write_whole(file: Path, text: str) -> None:
    partial = hidden_beside(file)
    try:
        partial.write_text(text, encoding="utf-8")
        flush(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def publish(partial: Path, folder: Path) -> None:
    """Flush the folder `partial`, and give it the name `folder`, in place of any that has it."""
    for path in (*partial.rglob("*"), partial):
        flush(path)
    old = folder.rename(hidden_beside(folder)) if folder.exists() else None
    partial.rename(folder)
    flush(folder.parent)
    if old is not None:
        shutil.rmtree(old, ignore_errors=True)


def discard(folder: Path) -> None:
    """Renamed first, so that nobody finds half of it."""
    shutil.rmtree(folder.rename(hidden_beside(folder)), ignore_errors=True)


def hidden_beside(path: Path) -> Path:
    """A fresh name for `path` while it is incomplete."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.partial")


def remove_partial_folders(parent: Path) -> None:
    """Those of a killed writer. The caller must know that there is no live one."""
    for leftover in parent.glob(".*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)
