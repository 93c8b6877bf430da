"""File operations on a store's location: a local directory or an fsspec URL."""

import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING

from stream_space.core.errors import StreamSpaceError
from stream_space.core.outputs import fsync_path, get_hidden_sibling
from stream_space.core.redaction import redact_credentials

if TYPE_CHECKING:
    from upath import UPath

type Location = "Path | UPath"

_synchronous_lock = threading.RLock()
"""fsspec's synchronous file systems, such as FTP's, share one client that is not thread-safe."""


def resolve_location(location: str | Path) -> Location:
    """Return a `Path` for a local `location`, and a `UPath` for a remote one."""
    if "://" not in str(location):
        return Path(location).expanduser()
    from upath import UPath

    if re.search(r"[*?\[]", str(location)):  # fsspec would take them for a pattern, even when it deletes
        raise StreamSpaceError(f"{location} contains one of * ? [, which a store's URL must not.")
    try:
        url = UPath(location)
        url.fs.invalidate_cache()  # another process may have written since this one last looked
        return Path(url.path) if "local" in url.fs.protocol else url
    except Exception as error:  # some protocols connect here, and each has its own error types
        raise StreamSpaceError(f"Cannot use {location}: {redact_credentials(error, location)}") from None


def join_location(directory: str | Path, name: str) -> str:
    """Return `directory/name` as a string, since `str(UPath)` omits the host."""
    return f"{str(directory).rstrip('/')}/{name}"


@contextmanager
def translate_remote_errors(location: Location) -> Iterator[None]:
    """Raise any error at a remote `location` as `StreamSpaceError`. Each protocol has its own error types.

    If the protocol is synchronous, the block holds a process-wide lock.
    """
    try:
        with nullcontext() if isinstance(location, Path) or location.fs.async_impl else _synchronous_lock:
            yield
    except Exception as error:
        if isinstance(location, Path) or isinstance(error, StreamSpaceError):
            raise
        raise StreamSpaceError(
            f"Cannot reach {location}: {redact_credentials(error, location)}. "
            "Check its address, and your credentials."
        ) from None


def read_object(file: Location) -> bytes:
    """Return the file's bytes in one request. `open` makes two, and fails if a commit comes between them."""
    return file.read_bytes() if isinstance(file, Path) else bytes(file.fs.cat_file(file.path))


def read_objects(directory: Location, names: list[str]) -> Iterator[bytes]:
    """Yield the bytes of each file in `names`. An object store gets the requests concurrently."""
    if isinstance(directory, Path):
        for name in names:
            with FileIO(f"{directory}/{name}") as file:  # pathlib would double the time for a small chunk
                yield file.readall()
    elif paths := [(directory / name).path for name in names]:
        yield from map(directory.fs.cat(paths).__getitem__, paths)


def write_files(directory: Location, contents: dict[str, bytes]) -> None:
    """Write `contents` by relative path. Each file is replaced atomically and durably."""
    if isinstance(directory, Path):
        _write_local_files(directory, contents)
    elif directory.fs.async_impl:  # an object store replaces an object at once, and takes many side by side
        directory.fs.pipe({(directory / name).path: content for name, content in contents.items()})
    else:
        for name, content in contents.items():
            partial = (directory / name).with_name(".partial")
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            directory.fs.mv(partial.path, (directory / name).path)


def _write_local_files(directory: Path, contents: dict[str, bytes]) -> None:
    """Do each step for all files before the next step, so that the disk can batch the flushes."""
    files = [directory / name for name in contents]
    partials = [get_hidden_sibling(file, "partial") for file in files]
    changed_directories = {file.parent for file in files}
    for parent in [parent for parent in changed_directories if not parent.exists()]:
        parent.mkdir(parents=True, exist_ok=True)
        changed_directories.update(
            ancestor for ancestor in parent.parents if ancestor.is_relative_to(directory)
        )
    try:
        for partial, content in zip(partials, contents.values(), strict=True):
            partial.write_bytes(content)
        for partial in partials:
            fsync_path(partial)
    except OSError:
        for partial in partials:
            partial.unlink(missing_ok=True)
        raise
    for partial, file in zip(partials, files, strict=True):
        partial.replace(file)
    for parent in changed_directories:
        fsync_path(parent)


def remove_directory(directory: Location) -> None:
    if isinstance(directory, Path):
        shutil.rmtree(directory, ignore_errors=True)
    elif directory.exists():
        directory.fs.rm(directory.path, recursive=True)
