"""Which files a model may not read: those that git ignores, credentials and open databases."""

import contextlib
import functools
import os
import re
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

import attrs
from pathspec import GitIgnoreSpec

from nursery_guard._delegation.workspace.ignored import Ignored, parse, verdict
from nursery_guard._util.blocking import stop_if_abandoned

Parts = tuple[str, ...]
"""The names on the way down from the workspace's folder, which is itself the empty tuple."""

_CREDENTIAL_FILES = """
    .env* *.env .dev.vars* .flaskenv
    !.env*example* !.env*sample* !.env*template* !.env*.dist !example.env !sample.env

    id_rsa* id_dsa* id_ecdsa* id_ed25519* ssh_host_*_key !id_*.pub !id_*.py
    *.pem *.key *.p8 *.p12 *.pfx *.ppk *.jks *.keystore *.keytab *.kdbx
    **/.ssh/** **/.gnupg/** **/.password-store/** **/age/keys.txt

    .netrc _netrc .authinfo .git-credentials .gitcookies .htpasswd .pgpass .my.cnf .mylogin.cnf
    .npmrc .yarnrc.yml .pypirc .dockercfg .s3cfg .boto .vault-token .terraformrc .databrickscfg
    .credentials* credentials credentials.json credentials.toml credentials.y*ml credentials.tfrc.*
    .secrets secrets.json secrets.toml secrets.y*ml client_secret*.json service[-_]account*.json
    application_default_credentials.json auth.json .claude.json oauth_creds.json rclone.conf
    kubeconfig *.kubeconfig *.tfstate *.tfstate.* *.tfvars *.tfvars.json .*_history

    **/.aws/** **/.azure/** **/.config/gcloud/** **/.kube/config **/.docker/config.json
    **/gh/hosts.yml **/glab-cli/config.yml **/github-copilot/*.json **/huggingface/*token*
    **/.m2/settings*.xml **/.gradle/gradle.properties **/pypoetry/auth.toml **/.kaggle/**
    **/.git/**/config **/.git/**/config.worktree **/.git/**/logs/** **/.hg/hgrc
"""
_CREDENTIALS = parse(_CREDENTIAL_FILES.split(), ignore_case=True)
# Source code often quotes a key's first line, so more of the key has to follow.
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\[rn])+([\w+/]{40}|Proc-Type:|Version:)"
)
_HEAD = 1 << 14

_DATABASE_COMPANIONS = ("-wal", "-shm", "-journal")
# The files that SQLite locks begin so: a database, and the index of its log.
_DATABASE_HEADERS = (b"SQLite format 3\0", (3007000).to_bytes(4, sys.byteorder))


class Allowed:
    """What a person wants read anyway, as patterns in the syntax of .gitignore."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = list(patterns)
        if isinstance(patterns, str) or not all(isinstance(each, str) for each in self._patterns):
            raise TypeError(f"allow must be a list of patterns, such as ['.env'], not {patterns!r}")
        try:
            self._spec = GitIgnoreSpec.from_lines(self._patterns)
        except (ValueError, re.error) as error:
            raise ValueError(f"allow holds a pattern that is not valid: {error}") from None

    def covers(self, parts: Parts, is_folder: bool) -> bool:
        """For a folder, it is enough that a pattern names something inside it."""
        path = "/".join(parts) + "/" * is_folder
        leads_in = is_folder and any(each.lstrip("/").startswith(path) for each in self._patterns)
        return leads_in or self._spec.match_file(path)


@attrs.define(slots=False)
class Withheld:
    """The answers for one call of a tool. The next call must see a changed ignore file."""

    _workspace: Path
    _allowed: Allowed

    def why(self, given: Parts, real: Parts, status: os.stat_result) -> str | None:
        """The reason, if it is withheld under any of its names."""
        is_folder = stat.S_ISDIR(status.st_mode)
        names = [given] if given == real else [given, real]
        if status.st_nlink > 1 and not is_folder and not self._allowed.covers(real, is_folder):
            names += self._hard_links.get((status.st_dev, status.st_ino), [])
        reasons = (self._why_by_name(parts, is_folder) for parts in names)
        return next(filter(None, reasons), None)

    def why_by_content(self, real: Parts, fd: int) -> str | None:
        """A private key may have any name."""
        if _PRIVATE_KEY.search(os.pread(fd, _HEAD, 0)) and not self._allowed.covers(real, False):
            return "is withheld, as it holds a private key"
        return None

    def _why_by_name(self, parts: Parts, is_folder: bool) -> str | None:
        if self._allowed.covers(parts, is_folder):
            return None
        # The whole path counts, since the workspace itself may be a folder such as ~/.aws.
        path = self._workspace.joinpath(*parts)
        if not is_folder and verdict(_CREDENTIALS, str(path).lstrip("/"), is_folder):
            return "is withheld, as such a file often holds credentials"
        try:
            return (
                "is withheld, as git ignores it" if self._ignored.covers(path, is_folder) else None
            )
        except (OSError, ValueError, RecursionError):
            return "is withheld, as an ignore file that may name it cannot be read"

    @functools.cached_property
    def _ignored(self) -> Ignored:
        return Ignored(self._workspace)

    @functools.cached_property
    def _hard_links(self) -> dict[tuple[int, int], list[Parts]]:
        """The names of each file that has several. Only a walk of the whole tree can find them."""
        names: dict[tuple[int, int], list[Parts]] = {}
        for folder, _, files in os.walk(self._workspace):
            above = Path(folder).relative_to(self._workspace).parts
            for name in files:
                stop_if_abandoned()
                try:
                    status = os.lstat(os.path.join(folder, name))
                except OSError:
                    continue
                if status.st_nlink > 1:
                    names.setdefault((status.st_dev, status.st_ino), []).append((*above, name))
        return names

    def is_open_database(self, name: str, folder: int, status: os.stat_result) -> bool:
        """Whether this file of the open `folder` is part of an SQLite database that is in use.

        Such a file must not even be opened. When a process closes any descriptor of a file, it
        loses all its POSIX locks on that file. Another process then takes itself for the
        database's last user, and deletes the log that we still write to.
        """
        # Its companions give away a database that was opened after this call began.
        related = [
            name.removesuffix(end) if name.endswith(end) else name + end
            for end in _DATABASE_COMPANIONS
        ]
        if any(os.access(each, os.F_OK, dir_fd=folder) for each in related):
            return True
        return (status.st_dev, status.st_ino) in self._databases_open_here

    @functools.cached_property
    def _databases_open_here(self) -> set[tuple[int, int]]:
        """Reading through a descriptor that is open already leaves the locks alone."""
        found = set()
        with contextlib.suppress(FileNotFoundError):  # as in a sandbox without /proc
            for fd in map(int, os.listdir("/dev/fd")):
                with contextlib.suppress(OSError):  # closed since, or open for writing only
                    status = os.fstat(fd)
                    if stat.S_ISREG(status.st_mode) and os.pread(fd, 16, 0).startswith(
                        _DATABASE_HEADERS
                    ):
                        found.add((status.st_dev, status.st_ino))
        return found
