"""Who may write to a run folder, and how a new run takes the place of the last.

A run is written whole into a draft inside the folder, and moved into place only once it is finished.
Nothing is deleted that advdim did not write and list.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from advdim import storage
from advdim.errors import InputError
from advdim.models.origin import NETWORKS
from advdim.progress import say
from advdim.runs.checkpoints import keep_networks
from advdim.runs.run import MARKER, REPORT, SETTINGS, SUMMARY, WORK, Run, check_format

IGNORED = (".ds_store", "thumbs.db", "desktop.ini")
INCOMPLETE = "incomplete"  # holds a run with failed jobs, where the folder has an earlier run to protect
DRAFT = "draft"
LONGEST_NAME = 60
# These vouch for the other files. They go first and return last, so no kill pairs them with another run's.
HEADS = (REPORT, "dataset.json", SUMMARY)


def default_folder(kind: str, *sources: str) -> Path:
    """Named after `sources`. A digest stands for what the name leaves out, so v1/a.pt is not v2/a.pt."""
    paths = [os.path.normpath(source) for source in sources if source]
    names = [Path(path).name for path in paths]
    parts = [re.sub(r"[^\w.]+", "-", name).strip("-.")[:LONGEST_NAME] for name in names]
    if any(len(Path(path).parts) > 1 or len(path) > LONGEST_NAME for path in paths):
        parts.append(storage.key_of(paths)[:6])
    return Path("runs") / "-".join([kind, *filter(None, parts)])


def folder_for(kind: str, out: str | Path | None, *sources: str) -> Path:
    return Path(out).expanduser() if out else default_folder(kind, *sources)


def destination(folder: Path) -> Path:
    """Where the run in `folder` lies once it is published."""
    return folder.parent.parent if folder.parts[-2:] == (MARKER, DRAFT) else folder


def check_free(folder: Path, kind: str) -> None:
    """Refuse a folder that holds anything but a run of this kind."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a folder with --out.")
    if (folder / MARKER).exists():
        check_format(folder)
    kinds = [path.stem for path in (folder / MARKER).glob("*.kind")]
    if kinds and kind not in kinds:
        raise InputError(f"{folder} holds a {kinds[0]} run. Choose another folder with --out.")
    if not kinds and any(p.name.lower() not in (*IGNORED, MARKER) for p in folder.glob("*")):
        raise InputError(
            f"{folder} holds other files, which are never overwritten. Choose another folder with --out."
        )


def check_apart(folder: Path, inputs: Iterable[Path]) -> None:
    """Refuse to write to `folder` if that could replace or remove any of `inputs`."""
    if not (folder / MARKER).exists():
        return
    root = folder.resolve()
    listed = {root / name for listing in (root / MARKER).glob("*.json") for name in _listed(listing)}
    for path in inputs:
        real = path.resolve()
        if real in listed or any(real.is_relative_to(root / own) for own in (WORK, MARKER, INCOMPLETE)):
            raise InputError(
                f"{path} is input to this run, and the run would replace it. Choose another folder than "
                f"{folder} with --out."
            )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / MARKER / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another advdim process is using {folder}.") from error
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Claim:
    folder: Path
    kind: str

    @property
    def work(self) -> Path:
        """For jobs, which outlive the run."""
        return self.folder / WORK

    @property
    def draft(self) -> Path:
        """Where the run is written, laid out as it will be in the folder."""
        return self.folder / MARKER / DRAFT

    @property
    def scratch(self) -> Path:
        """For files that end with the run."""
        return self.draft / MARKER / "scratch"

    def commit(self) -> None:
        _move_in(self.draft, self.folder)

    def publish(self, run: Run) -> Run:
        """Put the drafted `run` in place of the earlier one, or beside it if any of its jobs failed."""
        aside = self.folder / INCOMPLETE
        if run.summary.get("failures") and (self.folder / SUMMARY).exists():
            with claimed(aside, self.kind):
                _move_in(self.draft, aside)
            say(f"Jobs failed, so the earlier results in {self.folder} stay as they are.")
            return replace(run, folder=aside)
        self.commit()
        _clear(aside, self.folder)
        return replace(run, folder=self.folder)


@contextmanager
def claimed(
    folder: Path, kind: str, inputs: Iterable[Path] = (), *, finished: bool = False
) -> Iterator[Claim]:
    """Hold `folder` against other processes.

    `finished` vouches that it opened as a run, though a copy may have lost its hidden files.
    """
    if not finished:
        check_free(folder, kind)
    check_apart(folder, inputs)
    (folder / MARKER).mkdir(parents=True, exist_ok=True)
    claim = Claim(folder, kind)
    with locked(folder):
        (folder / MARKER / f"{kind}.kind").touch()
        if claim.draft.exists():
            shutil.rmtree(claim.draft)
        for scrap in storage.scraps(folder):
            scrap.unlink()
        try:
            yield claim
        finally:
            shutil.rmtree(claim.draft, ignore_errors=True)


def _listed(listing: Path) -> set[str]:
    """A listing that is missing or damaged lists nothing, so nothing is deleted on its word."""
    return set(storage.read_json(listing, list))


def _remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).unlink(missing_ok=True)


def _move_in(draft: Path, folder: Path) -> None:
    """All that takes room on the disk comes first. What follows only renames and deletes."""
    names = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
    heads = [Path(name) for name in HEADS if Path(name) in names]
    others = [name for name in names if name.parts[0] != MARKER and name not in heads]
    listings = [listing.relative_to(draft) for listing in (draft / MARKER).glob("*.json")]
    outdated = set[str]()
    _keep_own_settings(folder, draft)
    for listing in listings:
        old, new = _listed(folder / listing), _listed(draft / listing)
        storage.write_text(folder / listing, json.dumps(sorted(old | new)))  # until the old ones are gone
        if listing.stem == NETWORKS:
            keep_networks(folder, draft)
        else:
            outdated |= old - new
    for parent in {name.parent for name in others}:
        (folder / parent).mkdir(parents=True, exist_ok=True)

    for name in reversed(heads):
        (folder / name).unlink(missing_ok=True)
    _remove(folder, outdated)
    for name in (*others, *listings, *heads):
        shutil.move(draft / name, folder / name)


def _keep_own_settings(folder: Path, draft: Path) -> None:
    """A file of that name that no run has listed is the user's."""
    path = folder / SETTINGS
    listed = any(SETTINGS in _listed(listing) for listing in (folder / MARKER).glob("*.json"))
    if path.is_file() and (draft / SETTINGS).exists() and not listed:
        kept = path.replace(path.with_suffix(f".{storage.digest_of(path)[:8]}{path.suffix}"))
        say(f"Your {SETTINGS} is now {kept}, since the run writes its own.")


def _clear(aside: Path, folder: Path) -> None:
    """Remove an incomplete run that `folder` has made good, except for networks that only it holds."""
    if not (aside / MARKER).exists():
        return
    listed = {name for listing in (aside / MARKER).glob("*.json") for name in _listed(listing)}
    unique = {
        name
        for name in _listed(aside / MARKER / f"{NETWORKS}.json")
        if not storage.same_content(aside / name, folder / name)
    }
    _remove(aside, {*HEADS, *listed} - unique - ({"split.parquet"} if unique else set()))
    if not any(path.is_file() and MARKER not in path.relative_to(aside).parts for path in aside.rglob("*")):
        shutil.rmtree(aside)
