"""Nomad Variables, written only if nobody else has written since they were read."""

import base64
import zlib

from yurt.nomad.api import Api, NomadError


class Variables:
    def __init__(self, api: Api) -> None:
        self._api = api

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
        return [each["Path"] for each in await self._api.get("/v1/vars", prefix=prefix) or ()]

    async def get_blob(self, path: str) -> tuple[bytes | None, int]:
        items, version = await self.get(path)
        return zlib.decompress(base64.b64decode(items["deflated"])) if items else None, version

    async def put_blob(self, path: str, blob: bytes, version: int) -> bool:
        """Compressed, since a variable holds only 64 KiB."""
        return await self.put(
            path, {"deflated": base64.b64encode(zlib.compress(blob)).decode()}, version
        )
