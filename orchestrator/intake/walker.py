"""The one directory walker, for `run`, `submit`, the watcher, cup masks and the manifest."""

# `os.stat` on strings costs a third of `Path.stat`, which the watcher's sweep depends on.
# ruff: noqa: PTH114, PTH116, PTH118

import hashlib
import os
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from opticdisc.orchestrator.intake.own_output import exclude_output
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.paths import is_directory


@dataclass(frozen=True, kw_only=True)
class FileEntry:
    """A file on disk that has not been read yet, or a directory that cannot be listed."""

    # The absolute path of the input directory, or of the parent of an input file.
    root_directory: str
    # Relative to the input directory, with forward slashes. That of a directory ends in one.
    path: str
    size_bytes: int = 0
    mtime_ns: int | None = None
    # Set if `stat` or listing already shows that it cannot be read.
    read_error: str = ""

    @property
    def full_path(self) -> str:
        return f"{self.root_directory.rstrip(os.sep)}{os.sep}{self.path.replace('/', os.sep)}"

    @property
    def path_hash(self) -> str:
        """The key of its row in the store."""
        return hashlib.sha256(os.fsencode(self.full_path)).hexdigest()[:32]

    @property
    def is_directory(self) -> bool:
        return self.path.endswith("/")


@dataclass(kw_only=True, slots=True, eq=False)
class Directory:
    """A node of an input tree."""

    root: str
    real_path: str
    # Relative to `root`: "" or "a/b/".
    path: str = ""
    parent: Self | None = None

    @property
    def full_path(self) -> str:
        return f"{self.root.rstrip(os.sep)}{os.sep}{self.path}"

    def list_names(self) -> list[str]:
        """Return the entries' names, without opticdisc's own output. Raises OSError."""
        # This fails if the directory can be listed but not searched, so that no entry is readable.
        os.stat(self.full_path + ".")
        with os.scandir(path := Path(self.full_path)) as entries:
            names = [entry.name for entry in entries]
        return exclude_output(path, names, is_root=self.parent is None)

    def stat_child(self, name: str) -> FileEntry | Self | None:
        """Follow symbolic links, but return None for one that forms a cycle. Raises OSError."""
        full_path = self.full_path + name
        status = os.stat(full_path)
        if not stat.S_ISDIR(status.st_mode):
            return _make_entry(self.root, self.path + name, status)
        real_path = os.path.join(self.real_path, name)
        if os.path.islink(full_path):
            real_path = os.path.realpath(full_path)
        ancestor: Self | None = self
        while ancestor:
            if ancestor.real_path == real_path:
                return None
            ancestor = ancestor.parent
        path = f"{self.path}{name}/"
        return type(self)(root=self.root, real_path=real_path, path=path, parent=self)


def traverse[T](
    items: Iterator[T | Directory], expand: Callable[[Any], Iterator[T | Directory]]
) -> Iterator[T]:
    """Yield `items` depth first, with each directory replaced by `expand(directory)`."""
    stack = [items]
    while stack:
        for item in stack[-1]:
            if isinstance(item, Directory):
                stack.append(expand(item))
                break
            yield item
        else:
            stack.pop()


def resolve_input_paths(paths: Sequence[Path], listed_paths: Sequence[Path] = ()) -> list[Path]:
    """Return the paths as absolute ones, without any that lies within another.

    `listed_paths` need not exist: the walk reports each missing one as a failed file.
    """
    resolved = dict.fromkeys(
        [*map(_resolve_input_path, paths), *map(normalise_input_path, listed_paths)]
    )
    return [path for path in resolved if not any(parent in resolved for parent in path.parents)]


def walk_files(paths: Sequence[Path], excluded_paths: Collection[Path] = ()) -> Iterator[FileEntry]:
    """Yield every file at or below the absolute `paths`, sorted by name. Raises no OSError."""
    excluded = {os.path.realpath(path) for path in excluded_paths}
    return traverse(_list_roots(paths, excluded), partial(_list_children, excluded=excluded))


def stat_file(directory: str, path: str) -> FileEntry:
    try:
        return _make_entry(directory, path, os.stat(os.path.join(directory, path)))
    except OSError as error:
        return FileEntry(root_directory=directory, path=path, read_error=describe_open_error(error))


def describe_open_error(error: OSError) -> str:
    return f"it cannot be opened ({error.strerror}); check its permissions and that it is there"


def normalise_input_path(path: Path) -> Path:
    """Resolve a directory. A file keeps its own name, even if it is a symbolic link."""
    with suppress(OSError):
        if is_directory(path):
            return path.resolve()
    return path.parent.resolve() / path.name


def _resolve_input_path(path: Path) -> Path:
    try:
        path.lstat()
    except FileNotFoundError, NotADirectoryError, ValueError:
        raise OpticDiscError(f"There is no file or folder {path}. Check the path.") from None
    except OSError:
        pass  # The walk reports the cause, and the other paths are still processed.
    return normalise_input_path(path)


def _list_roots(paths: Sequence[Path], excluded: set[str]) -> Iterator[FileEntry | Directory]:
    for path in paths:
        try:
            if is_directory(path):
                yield Directory(root=str(path), real_path=os.path.realpath(path))
            elif os.path.realpath(path) not in excluded:
                yield stat_file(str(path.parent), path.name)
        except OSError as error:
            # Its type is unknown. The row of a directory is deleted once the path is accessible.
            yield FileEntry(
                root_directory=str(path.parent),
                path=f"{path.name}/",
                read_error=describe_open_error(error),
            )


def _list_children(directory: Directory, excluded: set[str]) -> Iterator[FileEntry | Directory]:
    root = directory.root
    try:
        names = directory.list_names()
    except OSError as error:
        yield FileEntry(
            root_directory=root, path=directory.path or "./", read_error=describe_open_error(error)
        )
        return
    for name in sorted(names):
        if f"{directory.real_path}{os.sep}{name}" in excluded:
            continue
        try:
            child = directory.stat_child(name)
        except OSError as error:
            child = FileEntry(
                root_directory=root,
                path=directory.path + name,
                read_error=describe_open_error(error),
            )
        if child and not (isinstance(child, Directory) and child.real_path in excluded):
            yield child


def _make_entry(root: str, path: str, status: os.stat_result) -> FileEntry:
    if not stat.S_ISREG(status.st_mode):
        return FileEntry(
            root_directory=root, path=path, read_error="it is a pipe or a device, not a file"
        )
    mtime_ns = status.st_mtime_ns
    if abs(mtime_ns) >= 2**63:
        # The store's 64 bits end in 2262. Unlike a clamped value, this one still shows a change.
        mtime_ns = 2**62 + mtime_ns % 2**62
    return FileEntry(root_directory=root, path=path, size_bytes=status.st_size, mtime_ns=mtime_ns)
