"""Podman or Docker, through the command line that they share."""

import asyncio
import json
import shutil
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from msgspec import Struct

from yurt.engines.base import Say, StartFailed

RUNTIMES = ("podman", "docker")
ANSWER_SECONDS = 120


class Image(Struct):
    id: str
    digest: str
    has_shell: bool = True


class Runtime:
    def __init__(self, name: str, program: str, *, rootless: bool) -> None:
        self.name, self.program, self.rootless = name, program, rootless
        self._images: dict[str, Image] = {}
        self._pulling: dict[str, asyncio.Lock] = {}

    @classmethod
    async def find(cls, wanted: str | None) -> Self:
        """The one that is wanted, or else the first that works."""
        problems = []
        for name in [wanted] if wanted else RUNTIMES:
            if not (program := shutil.which(name)):
                problems.append(f"{name} is not installed")
                continue
            question = "{{.Host.Security.Rootless}}" if name == "podman" else "{{.SecurityOptions}}"
            try:
                answer = await cls(name, program, rootless=False).ask("info", "--format", question)
                # Docker's client answers even when its daemon does not.
                if name == "docker":
                    await cls(name, program, rootless=False).ask("version")
            except StartFailed as error:
                problems.append(f"{name} does not work: {error}")
            else:
                return cls(name, program, rootless=answer == "true" or "rootless" in answer)
        raise StartFailed("; ".join(problems))

    async def ask(self, *arguments: str, holding: Sequence[int] = ()) -> str:
        process = await self._spawn(arguments, asyncio.subprocess.PIPE, holding)
        try:
            output, errors = await asyncio.wait_for(process.communicate(), ANSWER_SECONDS)
        except TimeoutError:
            raise StartFailed(f"'{self.name} {arguments[0]}' did not answer") from None
        finally:
            await _end(process)
        if process.returncode:
            raise StartFailed(reason_in(errors.decode(errors="replace")))
        return output.decode(errors="replace").strip()

    async def image(self, name: str, waiting: Say) -> Image:
        """Pulled if it is not here, and then the same for the whole run, even if its tag moves."""
        async with self._pulling.setdefault(name, asyncio.Lock()):
            if name not in self._images:
                try:
                    self._images[name] = await self._inspect(name)
                except StartFailed:
                    await self._pull(name, waiting)
                    self._images[name] = await self._inspect(name)
        return self._images[name]

    async def _inspect(self, name: str) -> Image:
        facts = json.loads(await self.ask("image", "inspect", name))[0]
        digests = [each.partition("@")[2] for each in facts.get("RepoDigests") or ()]
        own = "sha256:" + facts["Id"].removeprefix("sha256:")
        return Image(facts["Id"], facts.get("Digest") or next(iter(digests), own))

    async def _pull(self, name: str, waiting: Say) -> None:
        waiting(f"pulling {name}")
        process = await self._spawn(("pull", name), stderr=asyncio.subprocess.STDOUT)
        assert process.stdout
        lines = deque[str](maxlen=5)
        try:
            async for line in process.stdout:
                lines.append(line.decode(errors="replace").strip())
                waiting(f"pulling {name}; {lines[-1][:80]}")
            await process.wait()
        finally:
            await _end(process)
        if process.returncode:
            raise StartFailed(f"cannot pull {name}: " + reason_in("\n".join(lines)))

    async def _spawn(
        self, arguments: tuple[str, ...], stderr: int, holding: Sequence[int] = ()
    ) -> asyncio.subprocess.Process:
        return await asyncio.create_subprocess_exec(
            self.program,
            *arguments,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=stderr,
            pass_fds=holding,
            start_new_session=True,
        )


async def _end(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def reason_in(errors: str) -> str:
    """The line of a runtime's complaints that says what is wrong."""
    lines = [line.strip() for line in errors.splitlines() if line.strip()]
    telling = [line for line in lines if "error" in line.lower() and not line.startswith("time=")]
    return (telling or lines or ["no reason given"])[-1].removeprefix("Error: ")[:500]
