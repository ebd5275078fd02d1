"""Connections to a SQLite file that are safe across fork, on a network filesystem, and when the file is taken away.

On a local disk the file has a write-ahead log, and a connection stays open. That log needs shared memory, and SQLite's
locks are byte ranges, which AFS does not share between machines. So on any other filesystem the file has a rollback
journal, and each use takes a lock on the whole of `<path>.lock`, connects, and disconnects before it lets go. Opening
and closing are also what make NFS and AFS bring their caches up to date. A file that has once been used over a network
keeps its journal, so the file server's own processes take the lock too.

Writers take that lock with a write-ahead log too. SQLite 3.7.0 to 3.51.2 can lose a commit that restarts the log while
another connection begins a checkpoint (the "WAL-reset bug" on its page on WAL). Checkpoints happen inside commits, so
under the lock the two never overlap.

SQLite keeps a table of its locks in memory, and a forked child would inherit the table without the locks. So every
connection is closed before a fork, and is opened again when it is next needed.
"""

import contextlib
import errno
import fcntl
import logging
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from ..htcondor import StoreError, StoreUnavailable
from .base import StoreGone
from .filesystems import locking_problem, mount_of

log = logging.getLogger(__name__)

_LOCK_WAIT_SECONDS = 1.0
_SMALLEST_DATABASE = 512
_files: "weakref.WeakSet[SQLiteFile]" = weakref.WeakSet()
_files_lock = threading.Lock()
_held_for_fork = contextlib.ExitStack()
#: A process's own threads do not exclude each other through a POSIX lock, so they take turns through these.
_turns: dict[str, threading.Lock] = {}


class SQLiteFile:
    """`prepare` is given the first connection. It checks, makes or migrates the tables, and returns the store's id."""

    def __init__(self, path: str, prepare: Callable[[sqlite3.Connection], str]) -> None:
        self.label = f"The store {path}"
        self.id = ""
        self._path = os.path.realpath(path)
        self._cure = f"restore it, or move it aside together with {self._path}.lock"
        self._prepare = prepare
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._seen: os.stat_result | None = None
        self._refusal = ""
        with _files_lock:
            _files.add(self)
            self._turn = _turns.setdefault(self._path, threading.Lock())
        with self._translated():
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
        self._local = mount_of(self._path).is_local
        if problem := locking_problem(path):
            log.warning("%s", problem)

    @contextlib.contextmanager
    def connection(self, writing: bool = False) -> Iterator[sqlite3.Connection]:
        """Lend the connection to one thread, and raise SQLite's errors as StoreError."""
        with self._translated(), self._lock:
            if self._refusal:
                raise StoreGone(self._refusal)
            if self._connection:
                self._check_file(self._connection)
                with self._file_lock() if writing else contextlib.nullcontext():
                    yield self._connection
                return
            with self._file_lock() as lock_file, contextlib.ExitStack() as closing:
                if self.id:
                    self._check_file(None)
                else:
                    self._create_if_absent()
                db = sqlite3.connect(self._path, _LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
                closing.callback(db.close)
                if self._set_up(db, lock_file) == "wal":
                    self._connection = db
                    closing.pop_all()
                yield db

    def _create_if_absent(self) -> None:
        if not os.path.exists(self._path):
            check_not_deleted(self._path)
            for suffix in ("-wal", "-shm", "-journal"):  # A process may still have those of the deleted store open.
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._path + suffix)
            # Jobs' environments are kept here, so the file is its owner's alone.
            os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
        elif (size := os.path.getsize(self._path)) < _SMALLEST_DATABASE and (size or _was_used(self._path)):
            # SQLite would take a file of one byte for an empty one.
            raise StoreError(f"{self.label} is damaged (it has been cut to {size} bytes): {self._cure}")

    def _set_up(self, db: sqlite3.Connection, lock_file: int) -> str:
        """Make a new connection ready, and return its journal mode."""
        is_new = not os.path.getsize(self._path)
        if not self._local:  # This lets SQLite read a write-ahead log without shared memory.
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("PRAGMA synchronous = FULL")
        if self.id:
            self._check_id(db)
        elif is_new and self._local:
            db.execute("PRAGMA journal_mode = WAL")
        found = self.id or self._prepare(db)
        mode: str = db.execute("PRAGMA journal_mode").fetchone()[0]
        if mode != "wal" or not self._local:
            # NFS can go on saying that a file is absent or empty after another machine has written it. A journal
            # that stays in place is always opened, so that a crashed writer's changes are always rolled back.
            mode = db.execute("PRAGMA journal_mode = PERSIST").fetchone()[0]
            if mode == "wal":
                raise sqlite3.OperationalError("database is locked")
            db.execute("PRAGMA journal_size_limit = 1000000")
        elif is_new:
            db.execute("PRAGMA wal_checkpoint")  # This puts the id into the main file, where _check_file looks.
        self._seen = os.stat(self._path)
        if not self.id:
            if os.pread(lock_file, 100, 0) != found.encode():
                os.pwrite(lock_file, found.encode(), 0)
            with contextlib.suppress(OSError):  # Whoever may write to the store has to be able to lock it.
                os.fchmod(lock_file, self._seen.st_mode & 0o666)
        self.id = found
        return mode

    def _check_file(self, db: sqlite3.Connection | None) -> None:
        """Refuse to go on if the file has been taken away. SQLite would go on writing to the one that it has open."""
        try:
            now = os.stat(self._path)
        except FileNotFoundError:
            raise self._refuse("deleted or moved") from None
        if now.st_size < _SMALLEST_DATABASE:
            raise self._refuse(f"cut to {now.st_size} bytes")
        if db and self._seen:
            if not os.path.samestat(now, self._seen):
                raise self._refuse("replaced")
            if now.st_mtime_ns != self._seen.st_mtime_ns:
                db.execute("PRAGMA shrink_memory")
                self._check_id(db)
                self._seen = now

    def _check_id(self, db: sqlite3.Connection) -> None:
        if db.execute("SELECT id FROM store").fetchall() != [(self.id,)]:
            raise self._refuse("replaced")

    def _refuse(self, what: str) -> StoreError:
        self._refusal = (
            f"{self.label} was {what} while it was in use, so nothing more can be recorded. Jobs that are in a pool go"
            " on: restore the store to follow them, or remove them with condor_rm."
        )
        return StoreGone(self._refusal)

    @contextlib.contextmanager
    def _file_lock(self) -> Iterator[int]:
        with self._turn:
            descriptor = os.open(f"{self._path}.lock", os.O_CREAT | os.O_RDWR, 0o666)
            try:
                deadline = time.monotonic() + _LOCK_WAIT_SECONDS
                while not _try_to_lock(descriptor):
                    if time.monotonic() > deadline:
                        raise sqlite3.OperationalError("database is locked")
                    time.sleep(random.uniform(0.001, 0.02))
                yield descriptor
            finally:
                os.close(descriptor)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            text = str(error)
            if "locked" in text or "locking protocol" in text:
                raise StoreUnavailable(f"{self.label} is locked by another process") from None
            if type(error) is sqlite3.DatabaseError or "no such" in text:
                raise StoreError(f"{self.label} is damaged ({text}): {self._cure}") from None
            hint = ". Is its disk full, or its quota used up?" if "I/O" in text or "space" in text else ""
            if getattr(error, "errno", None) in (errno.ENOLCK, errno.ENOSYS):
                hint = ". Its filesystem has no locks: name another place with store: in the configuration."
            raise StoreError(f"{self.label} cannot be used: {text}{hint}") from None

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def close(self) -> None:
        with self._translated(), self._lock:
            self._disconnect()


def _was_used(path: str) -> bool:
    """The lock file has the id of the store that was last opened here. Opening that file could drop our lock on it."""
    try:
        return os.path.getsize(f"{path}.lock") > 0
    except FileNotFoundError:
        return False


def check_not_deleted(path: str) -> None:
    """Raise StoreError if there was a store at this path, which has none now."""
    if _was_used(path):
        raise StoreError(
            f"The store {path} has been deleted or moved. A new one would not know its jobs, and would run them again"
            f" under the same names. Restore it, or delete {path}.lock to begin a new one."
        )


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _disconnect_all() -> None:
    """Close every connection, and let none be opened until the fork is over."""
    _files_lock.acquire()
    for file in _files:
        _held_for_fork.enter_context(file._lock)
        file._disconnect()


def _allow_connections() -> None:
    _held_for_fork.close()
    _files_lock.release()


os.register_at_fork(before=_disconnect_all, after_in_parent=_allow_connections, after_in_child=_allow_connections)
