"""Translates errors from Redis and redis-py into broker errors.

Redis reports most errors only as text. This file alone reads that text; other code uses types and fields.
"""

from collections.abc import Sequence

from redis import exceptions

from geowatch.brokers.errors import BrokerDown, BrokerError, Denied, LoginFailed, Unsupported
from geowatch.text import printable

_CLUSTER = (exceptions.AskError, exceptions.ClusterCrossSlotError, exceptions.ClusterDownError)
_HAVE_SUBCOMMANDS = ("XINFO", "XGROUP")


class StreamMissing(BrokerError):
    """The stream or the group does not exist, or the key holds another type."""


class GroupExists(BrokerError):
    """The stream already has a group of this name."""


class KeyDenied(Denied):
    """The user may run the command, but not on this key."""


def connection_error(error: Exception, address: str) -> BrokerDown:
    text = printable(str(error), 200).rstrip(".")
    if isinstance(error, exceptions.AuthenticationError | exceptions.AuthenticationWrongNumberOfArgsError):
        return LoginFailed.with_fix(
            f"Redis at {address} refused the login.", "Check username and password_file."
        )
    if isinstance(error, exceptions.BusyLoadingError):
        return BrokerDown.with_fix(f"Redis at {address} is loading its data after a start.", "Wait for it.")
    if any(word in text.lower() for word in ("ssl", "certificate")):
        return LoginFailed.with_fix(
            f"TLS with {address} failed: {text}.", "Check ca_file, cert_file and the host name."
        )
    if isinstance(error, TimeoutError | exceptions.TimeoutError):
        return BrokerDown.with_fix(
            f"Redis at {address} did not answer in time.", "Check the server and the network."
        )
    if isinstance(error, exceptions.ResponseError):
        # While connecting, the reply may quote the arguments of AUTH.
        return LoginFailed.with_fix(
            f"Redis at {address} refused the login or the database number.", "Check the url."
        )
    if isinstance(error, exceptions.InvalidResponse):
        return BrokerDown.with_fix(
            f"What answers at {address} is not Redis.", "Check the url's scheme and port."
        )
    return BrokerDown.with_fix(
        f"Cannot reach Redis at {address} ({text}).", "Check the url, and whether it needs TLS."
    )


def reply_error(error: Exception, command: Sequence[object], user: str) -> BrokerError:
    # An unknown command's reply goes on to quote its arguments, which may be a payload.
    text = printable(str(error).split(", with args")[0].split(" script: ")[0], 200).rstrip(".")
    name, key = _name_and_key(command)
    if isinstance(error, exceptions.NoPermissionError) or "can't run this command" in text:
        return _denied(text, name, key, user)
    if isinstance(error, exceptions.OutOfMemoryError):
        return BrokerError(
            "Redis is out of memory and takes no writes. Raise maxmemory, or trim streams (max_entries)."
        )
    if isinstance(error, exceptions.ReadOnlyError):
        return BrokerError("This Redis is a read-only replica. Point the url at the primary.")
    if isinstance(error, _CLUSTER):
        return Unsupported(
            f"This is a Redis Cluster, and the keys of {name} {key} are not all in one slot of this node. "
            "Give all topics one hash tag, as in {geo}.raw, and point the url at the node that holds it."
        )
    if text.startswith(("NOGROUP", "WRONGTYPE", "no such key", "UNBLOCKED")):
        return StreamMissing(f"Redis has no such stream or group for {name} {key}: {text}.")
    if text.startswith("BUSYGROUP"):
        return GroupExists(f"Redis refused {name} {key}: {text}.")
    if text.startswith(("unknown command", "unknown subcommand")):
        return Unsupported(f"This server has no {name}. geowatch needs Redis 7.0 or later.")
    return BrokerError(f"Redis refused {name} {key}: {text}.")


def command_denied(user: str, name: str) -> Denied:
    grant = f"ACL SETUSER {user} +{name.lower().replace(' ', '|')}"
    return Denied.with_fix(f"Redis user {user} may not run {name}.", grant, is_command=True)


def _denied(text: str, name: str, key: str, user: str) -> Denied:
    if "key" in text and "to run" not in text:
        grant = f"ACL SETUSER {user} ~{key.rpartition(':')[0] or key}*"
        return KeyDenied.with_fix(f"Redis user {user} may not use {name} on {key}.", grant, is_command=True)
    if "can't run this command" in text or ("script" in text and "to run" not in text):
        return Denied(f"Redis user {user} lacks a command that a script uses. See the ACLs in docs/redis.md.")
    return command_denied(user, name)


def _name_and_key(command: Sequence[object]) -> tuple[str, str]:
    name = str(command[0])
    if name in _HAVE_SUBCOMMANDS:
        name, at = f"{name} {command[1]}", 2
    elif name.startswith("EVAL"):
        at = 3
    else:
        at = command.index("STREAMS") + 1 if name.startswith("XREAD") else 1
    key = command[at] if at < len(command) else ""
    return name, printable(key if isinstance(key, bytes) else str(key), 200)
