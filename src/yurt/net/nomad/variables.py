"""Nomad Variables, written only if nobody else has written since they were read."""

import asyncio
import base64
import os
import zlib
from contextlib import suppress

from yurt.base.errors import YurtError
from yurt.net.nomad.api import Api, NomadError

PART_BYTES = 48_000  # In base64 this just fits in a variable, which holds 64 KiB.


class Variables:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._split: dict[str, str | None] = {}  # Where each blob's parts were when last read.

    async def get(self, path: str) -> tuple[dict[str, str], int]:
        """The items, and the version: 0 if there is no such variable."""
        found = await self._api.get(f"/v1/var/{path}")
        return (found["Items"] or {}, found["ModifyIndex"]) if found else ({}, 0)

    async def put(self, path: str, items: dict[str, str], version: int) -> bool:
        try:
            if items:
                await self._api.send(
                    "PUT", f"/v1/var/{path}", {"Path": path, "Items": items}, cas=str(version)
                )
            elif version:
                await self._api.send("DELETE", f"/v1/var/{path}", cas=str(version))
        except NomadError as error:
            if error.status == 409:
                return False
            raise
        return True

    async def paths(self, prefix: str) -> list[str]:
        return [found["Path"] for found in await self._api.get("/v1/vars", prefix=prefix) or ()]

    # Blobs: compressed, and if that is not enough, in parts that the variable names.

    async def get_blob(self, path: str) -> tuple[bytes | None, int]:
        last = None
        while True:
            items, version = await self.get(path)
            self._split[path] = parts = items.get("parts")
            if not parts:
                blob = zlib.decompress(base64.b64decode(items["deflated"])) if items else None
                return blob, version
            if deflated := await self.get_parts(parts):
                return zlib.decompress(deflated), version
            if version == last:  # Otherwise a writer has replaced them.
                raise YurtError(f"some of the Nomad variables {parts}-* have been deleted")
            last = version

    async def put_blob(self, path: str, blob: bytes, version: int) -> bool:
        deflated, old, new = zlib.compress(blob), self._split.get(path), None
        if len(deflated) > PART_BYTES:
            await self.put_parts(new := f"{path}/{os.urandom(6).hex()}", deflated)
        items = {"parts": new} if new else {"deflated": base64.b64encode(deflated).decode()}
        is_written = await self.put(path, items, version)
        if old or new:
            # A write that was sent twice is refused although it was made, so look.
            current = (await self.get(path))[0].get("parts")
            for unused in filter(None, {old, new} - {current}):
                await self.delete_parts(unused)
        return is_written

    async def put_parts(self, prefix: str, data: bytes) -> None:
        """The first part says how many there are, and is written last."""
        pieces = [data[start : start + PART_BYTES] for start in range(0, len(data), PART_BYTES)]

        async def put(number: int) -> None:
            items = {"data": base64.b64encode(pieces[number]).decode(), "of": str(len(pieces))}
            await self._api.send("PUT", f"/v1/var/{prefix}-{number}", {"Items": items})

        await asyncio.gather(*map(put, range(1, len(pieces))))
        await put(0)

    async def has_parts(self, prefix: str) -> bool:
        return bool((await self.get(f"{prefix}-0"))[0])

    async def get_parts(self, prefix: str) -> bytes | None:
        if not (first := (await self.get(f"{prefix}-0"))[0]):
            return None
        others = (self.get(f"{prefix}-{number}") for number in range(1, int(first["of"])))
        parts = [first, *(items for items, _ in await asyncio.gather(*others))]
        return b"".join(base64.b64decode(part["data"]) for part in parts) if all(parts) else None

    async def delete_parts(self, prefix: str) -> None:
        """A token that may not destroy variables leaves them, which costs only room."""
        with suppress(NomadError):
            for path in sorted(await self.paths(f"{prefix}-")):
                await self._api.send("DELETE", f"/v1/var/{path}")
