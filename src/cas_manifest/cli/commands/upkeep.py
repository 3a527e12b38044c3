"""The commands that look after a store: verify, pack, cache and unlock."""

import typer

import cas_manifest as cas
from cas_manifest.cli import options, output
from cas_manifest.cli.options import argument, option
from cas_manifest.cli.output import fail, say, say_json, warn, with_progress
from cas_manifest.cli.session import Session, open_location
from cas_manifest.support.text import counted, format_bytes


def verify(
    session: Session,
    names: list[str] | None = argument("NAME", "What to check.  [default: the whole store]", None),
    repair_from: str | None = option(
        "--repair-from", "LOCATION", "Restore what is damaged from this store."
    ),
) -> None:
    """Rehash objects, and report the missing and the corrupt.

    The exit code is 1 if any damage remains.

    \b
    Example:
      casm verify prod/model
      casm verify --repair-from s3://bucket/models
    """
    store = session.store
    donor = None if repair_from is None else open_location(repair_from)
    report = with_progress(cas.verify, store, *names or (), repair_from=donor)
    say_json({"ok": report.ok, **vars(report)}) if session.as_json else _say_verified(report)
    if not report.ok:
        raise typer.Exit(1)


def _say_verified(report: "cas.VerifyReport") -> None:
    from cas_manifest.format.hashing import HOW_TO_HEAL

    for label, texts in (
        ("repaired", sorted(report.repaired)),
        ("missing", sorted(report.missing)),
        ("", [HOW_TO_HEAL] if report.missing else []),
        ("corrupt", [report.reasons[object_id] for object_id in sorted(report.corrupt)]),
        ("archived", sorted({report.reasons[blob] for blob in report.archived})),
        ("bad tag", [report.bad_tags[key] for key in sorted(report.bad_tags)]),
        ("bad notes", [report.bad_notes] if report.bad_notes else []),
        ("hurts", sorted(report.hurt)),
    ):
        say(*(f"{label:<9} {text}" for text in texts))
    damage = f"{len(report.missing):,} missing, {len(report.corrupt):,} corrupt"
    if report.archived:
        damage += f", {len(report.archived):,} archived"
    if report.bad_tags:
        damage += f", {counted(len(report.bad_tags), 'bad tag')}"
    if report.bad_notes:
        damage += ", unreadable notes"
    absent = f" Thin copies left out {len(report.omitted):,}." if report.omitted else ""
    for word, ids in (("Evicted", report.evicted), ("Erased", report.erased)):
        absent += f" {word}: {len(ids):,}." if ids else ""
    verdict = "all sound" if report.ok else damage
    say(f"Checked {counted(report.checked, 'object')}: {verdict}.{absent}")


def pack(session: Session, dry_run: bool = options.DRY_RUN) -> None:
    """Convert a plain store to a packed one, in place.

    Ids stay the same. Afterwards hashfs and cas-manifest 1.0.0 cannot read the store, so stop
    those first. It can be stopped and run again. `casm copy` to a plain store is the way back.

    \b
    Example:
      casm pack --dry-run
      casm pack --store s3://bucket/models
    """
    report = with_progress(cas.pack_store, session.store, dry_run=dry_run)
    what = f"{counted(report.blobs, 'blob')} ({format_bytes(report.bytes)})"
    if report.stored_bytes is None:
        done = f"Would pack {what}."
    else:
        done = f"Packed {what} into {format_bytes(report.stored_bytes)}."
    session.result(report, done, *report.notes)
    if report.corrupt:
        warn(f"Left {counted(len(report.corrupt), 'corrupt blob')} loose. See `casm verify`.")
        raise typer.Exit(1)


def cache(
    session: Session,
    trim: str | None = option(
        "--trim", "SIZE", "Evict the least recently used files down to this size."
    ),
) -> None:
    """Show or trim the local cache of a store.

    The cache lies in the user's cache folder, or under $CASM_CACHE_DIR.

    \b
    Example:
      casm cache --store s3://bucket/models --trim 10GB
    """
    limit = None if trim is None else options.parse_size(trim, "--trim")
    store = session.store
    if not (local := store.object_cache if store.packed else store.own_cache()):
        fail(
            f"{store.location} is a plain folder, and only a bucket or a packed store has a cache."
        )
    evicted = None if limit is None else local.trim(limit)
    usage = local.usage()
    if session.said_json({"path": local.path, **vars(usage), "evicted": evicted}):
        return
    if evicted:
        say(f"Evicted {counted(evicted.files, 'file')} ({format_bytes(evicted.bytes)}).")
    say(f"{local.path} holds {counted(usage.files, 'file')} ({format_bytes(usage.bytes)}).")


def unlock(session: Session, dry_run: bool = options.DRY_RUN, yes: bool = options.YES) -> None:
    """Show which gc holds the store, and release a dead one's hold.

    A gc that is killed leaves its sweep in a bucket, which stops later ones. In a folder, the
    lock frees itself.

    \b
    Example:
      casm unlock --store s3://bucket/models
    """
    from cas_manifest.store.collector import release_sweep, running_collector

    def confirm_dead() -> None:
        if not yes:
            output.confirm("Removing it while that gc runs can lose data. Is that process dead?")

    store, tell = session.store, session.tell
    holder = running_collector(store)
    tell(f"The sweep is held by {holder}." if holder else f"No gc holds {store.location}.")
    removed = False
    if holder and not dry_run:
        removed = release_sweep(store, holder, confirm_dead)
        tell("Removed the sweep." if removed else "That gc has ended. Nothing was removed.")
    held = holder and {"who": holder.who, "pid": holder.pid, "since": holder.since}
    session.result({"holder": held, "removed": removed})
