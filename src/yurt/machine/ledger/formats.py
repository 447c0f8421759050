"""Accounts as bytes. Those of the first format last as long as the members that stored them."""

from typing import Any, Literal

import msgspec

from yurt.policy.capacity.accounts import Account

_DECODER = msgspec.msgpack.Decoder(tuple[Literal[2], Account] | dict[str, Any])
_ENCODER = msgspec.msgpack.Encoder()


def encode(account: Account) -> bytes:
    return _ENCODER.encode((2, account))


def decode(blob: bytes) -> Account:
    stored = _DECODER.decode(blob)
    return _from_format_1(stored) if isinstance(stored, dict) else stored[1]


def _from_format_1(old: dict[str, Any]) -> Account:
    holder = old.get("holder", {})
    kind = holder.get("kind", "member")
    holder |= {key: old[key] for key in ("pipes", "files") if key in old}
    holder["type"] = "run" if kind in ("exec", "build") else kind
    grants = {name: [_claim(claim), *rest] for name, (claim, *rest) in old.get("holds", {}).items()}
    new = old | {"holder": holder, "grants": grants, "pending": old.get("want")}
    if first := old.get("first_waiting"):
        new["first_waiting"] = first[0], _claim(first[1])
    return msgspec.convert(new, Account)


def _claim(old: list[Any]) -> list[Any]:
    resources, exclusion_key, *flags = old
    return [[*resources, {exclusion_key: 1} if exclusion_key else {}], *flags]
