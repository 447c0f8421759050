#!/usr/bin/env python3
"""`yurt build`, beside the same build with a fixed -j, in the same run.

A build in little memory runs in a cgroup with that limit and no swap, which holds yurt too. The
real projects are Debian 12's sources, fetched from apt's mirror.
"""

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

import build_tools
from building import BUILD, DEBIAN, in_memory, shown_build
from measuring import measure, scratch, verdict

from tests.rigs.builds import MAKEFILE, one_liners, table
from tests.rigs.needs import ROOT
from tests.rigs.workspace import MIB

MOST_FIRST, MOST_SECOND, MOST_TINY, MOST_GROWTH, MOST_MIB = 0.8, 0.7, 1.25, 1.5, 190
MOST_CONFIGURE = 1.25


def mixed(rounds: int) -> bool:
    firsts, seconds, again, peak = [], [], 0, 0.0
    for _ in range(min(rounds, 3)):
        with scratch() as root:
            (folder := root / "tree").mkdir()
            for number in range(16):
                count = 1_360_000 if number < 4 else 280_000
                (folder / f"t{number:02}.c").write_text(table(f"t{number}", count))
            (folder / "Makefile").write_text(MAKEFILE)
            serial = in_memory(450, ["make", "-j1"], folder, "rm -f *.o")
            for ratios in (firsts, seconds):
                ours = in_memory(450, [*BUILD, "make", "-j16"], folder, "rm -f *.o")
                ratios.append((ours.seconds or float("inf")) / serial.seconds)
                peak = max(peak, shown_build(folder)["peak_bytes"] / MIB)
            again += ours.again
            sizes = [measure(["cc", "-c", f"t{n:02}.c"], folder).mib for n in (0, 15)]
            pair = in_memory(450, ["make", "-j2"], folder, "rm -f *.o", 3 * serial.seconds)
    print(f"4 sources of {sizes[0]:.0f} MiB and 12 of {sizes[1]:.0f}, in 450 MiB")
    print(f"  make -j1: {serial}; make -j2: {pair}")
    first, second = median(firsts), median(seconds)
    return verdict(
        f"  yurt, in times make -j1: {first:.2f}, then {second:.2f} with {again} run again; "
        f"peak {peak:.0f} MiB",
        is_within=first <= MOST_FIRST and second <= MOST_SECOND and not again and peak <= 450,
    )


def tiny(rounds: int) -> bool:
    pairs = []
    with scratch() as folder:
        one_liners(folder, 300)
        for _ in range(rounds):
            shutil.rmtree(folder / "state", ignore_errors=True)
            make = ["make", "--always-make", "-j2"]
            pairs.append([measure(each, folder).seconds for each in ([*BUILD, *make], make)])
    ratios = [ours / plain for ours, plain in pairs]
    return verdict(
        f"300 one-line files: {median(ratios):.2f} times make -j2 ({min(ratios):.2f} to "
        f"{max(ratios):.2f}), which takes {median(plain for _, plain in pairs):.1f} s",
        is_within=median(ratios) <= MOST_TINY,
    )


def configure(rounds: int) -> bool:
    with scratch() as root:
        subprocess.run(
            [ROOT / "examples/re2/fetch", "libpng1.6"], cwd=root, env={"PATH": DEBIAN}, check=True
        )
        pairs = [
            [measure([*prefix, "./configure"], root / "source").seconds for prefix in (BUILD, [])]
            for _ in range(min(rounds, 5))
        ]
    ratios = [ours / plain for ours, plain in pairs]
    return verdict(
        f"libpng's ./configure: {median(ratios):.2f} times its plain time ({min(ratios):.2f} to "
        f"{max(ratios):.2f}), which is {median(plain for _, plain in pairs):.1f} s",
        is_within=median(ratios) <= MOST_CONFIGURE,
    )


def many(_: int) -> bool:
    each = []
    for count in (2000, 20_000):
        with scratch() as folder:
            names = " ".join(f"s{number}" for number in range(count))
            (folder / "Makefile").write_text(f"all: {names}\n{names}:\n\t@yurt-step true $@\n")
            cost = measure([*BUILD, "make", "-j256"], folder)
            assert f"yurt: {count} steps" in (folder / "output").read_text()
            each.append(1000 * cost.seconds / count)
    return verdict(
        f"2,000 steps, then 20,000, at -j256: {each[0]:.2f} ms each, then {each[1]:.2f}, in "
        f"{cost.mib:.0f} MiB",
        is_within=each[1] <= MOST_GROWTH * each[0] and cost.mib <= MOST_MIB,
    )


def real(package: str, mib: int, prepare: Callable[[Path], tuple[list[str], str]]) -> bool:
    with scratch() as root:
        fetch = [ROOT / "examples/re2/fetch", package]
        subprocess.run(fetch, cwd=root, env={"PATH": DEBIAN}, check=True)
        command, clean = prepare(folder := root / "source")
        print(f"{package}, by {command[0]}, in {mib} MiB", flush=True)
        fixed = {1: in_memory(mib, [*command, "-j1"], folder, clean)}
        for jobs in (2, 16):
            fixed[jobs] = in_memory(
                mib, [*command, f"-j{jobs}"], folder, clean, 2 * fixed[1].seconds
            )
        print("  " + "; ".join(f"-j{jobs}: {each}" for jobs, each in fixed.items()), flush=True)
        ours = [in_memory(mib, [*BUILD, *command, "-j16"], folder, clean) for _ in range(2)]
    best = min(each.seconds for each in fixed.values() if each.seconds)
    return verdict(
        f"  yurt, -j16: {ours[0]}; then {ours[1]}",
        is_within=not fixed[16].seconds
        and all(each.seconds and each.seconds < best for each in ours),
    )


def with_make(folder: Path) -> tuple[list[str], str]:
    """The library, static and shared. Debian leaves out the tables, which its Makefile can make."""
    return ["make", "REBUILD_TABLES=1"], "rm -rf obj"


def with_cmake(folder: Path) -> tuple[list[str], str]:
    flags = ["-DCMAKE_BUILD_TYPE=RelWithDebInfo", "-DYAML_CPP_BUILD_TESTS=OFF"]
    subprocess.run(
        ["cmake", "-GNinja", "-Bout", *flags], cwd=folder, check=True, capture_output=True
    )
    return ["ninja", "-Cout"], "ninja -Cout clean"


def with_cargo(folder: Path) -> tuple[list[str], str]:
    """Its crates are Debian's too, unpacked beside it and not installed."""
    (crates := folder.parent / "crates").mkdir()
    planning = ["apt-get", "build-dep", "--simulate", "-oDir::State::status=/dev/null", "./"]
    plan = subprocess.check_output(planning, cwd=folder, text=True)
    names = re.findall(r"^Inst (librust-\S+)", plan, re.MULTILINE)
    subprocess.run(
        ["apt-get", "-qq", "download", *names], cwd=crates, check=True, capture_output=True
    )
    for package in crates.glob("*.deb"):
        subprocess.run(["dpkg-deb", "-x", package, crates], check=True)
    (folder / "Cargo.lock").unlink()
    manifest = folder / "Cargo.toml"  # It offers a feature that Debian's crates have dropped.
    manifest.write_text(re.sub(r"(?m)^simd-accel.*", "", manifest.read_text()))
    (folder / ".cargo").mkdir(exist_ok=True)
    (folder / ".cargo/config.toml").write_text(
        'source.crates-io.replace-with = "debian"\n'
        f'source.debian.directory = "{crates}/usr/share/cargo/registry"\n'
    )
    return ["cargo", "build", "--offline", "--release"], "rm -rf target"


PARTS = {
    "mixed": mixed,
    "tiny": tiny,
    "configure": configure,
    "many": many,
    "make": lambda _: real("re2", 320, with_make),
    "cmake": lambda _: real("yaml-cpp", 200, with_cmake),
    "cargo": lambda _: real("rust-ripgrep", 270, with_cargo),
    **build_tools.PARTS,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=11)
    chosen = parser.parse_args()
    sys.exit(not all([PARTS[part](chosen.rounds) for part in chosen.parts]))  # noqa: C419
