# What with-cgroup2 and with-systemd share. Each fills $work/boot, and then calls `boot`.
#
# The guest is Debian's kernel under qemu's software emulation, where code runs 20 to 50 times
# slower. It sees this machine's files, with its own writes kept in memory, and has no network but
# its own loopback. Needs x86_64 and Debian's qemu-system-x86, busybox-static and cpio.
set -euo pipefail

die() { echo "${0##*/}: $*" >&2; exit 125; }
require() { for tool; do command -v "$tool" >/dev/null || die "$tool is not installed"; done; }
(($#)) || die "usage: ${0##*/} COMMAND..."
require qemu-system-x86_64 busybox cpio flock

# In load order: each needs only those before it.
modules="virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci
         netfs fscache 9pnet 9pnet_virtio 9p overlay"
cache=${XDG_CACHE_HOME:-$HOME/.cache}/with-cgroup2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mkdir -p "$cache"
{
    flock 9 # Guests may start together.
    if [[ ! -e $cache/vmlinuz || ! -e $cache/brd.ko ]]; then
        package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')
        [[ -n $package ]] || die "no kernel package known: run apt-get update"
        (cd "$work" && apt-get -qq download "$package" 2>/dev/null && dpkg-deb -x ./*.deb kernel) ||
            die "cannot download $package"
        for module in $modules brd; do find "$work/kernel" -name "$module.ko" -exec cp {} "$cache" \;; done
        cp "$work"/kernel/boot/vmlinuz-* "$cache/vmlinuz"
    fi
} 9>"$cache/lock"

# $extra is laid over the guest's files.
extra=$work/boot/extra
mkdir -p "$work"/boot/{bin,host,scratch,new,extra}
cp "$(command -v busybox)" "$work/boot/bin/"
cp "$(command -v busybox)" "$extra/"
cp "$cache/brd.ko" "$extra/" # A disk in memory, for a test to swap to.
cp "$cache"/*.ko "$work/boot/"
printf 'cd %q && export PATH=%q HOME=%q && %s\n' \
    "$PWD" "$PATH:/usr/local/bin" "$HOME" "${*@Q}" >"$extra/command"

# boot MEBIBYTES SECONDS KERNEL_ARGUMENTS THREADS <INIT
#
# THREADS is "multi" for a thread of qemu's for each of the two CPUs, or "single" for one in all.
# INIT is the rest of the guest's first script, which finds its root at /new. The command must write
# its output to /dev/ttyS1, and its status to /dev/ttyS2.
boot() {
    cat - /dev/fd/3 3<&0 >"$work/boot/init" <<INIT
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in $(echo $modules); do insmod /\$module.ko; done
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t tmpfs scratch /scratch && mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work root /new
INIT
    chmod +x "$work/boot/init"
    (cd "$work/boot" && find . | cpio --quiet -o -H newc) >"$work/initrd"

    # A third less time: an old CPU has no AVX or string instructions that are slow to emulate, and
    # code that is always loaded at one address is translated only once.
    local arguments="console=ttyS0 quiet panic=-1 norandmaps mitigations=off init_on_alloc=0 $3"
    timeout "$2" qemu-system-x86_64 -accel "tcg,thread=$4" -cpu Nehalem -smp 2 \
        -m "$1" -display none -monitor none -no-reboot -nic none \
        -serial "file:$work/console" -serial stdio -serial "file:$work/status" \
        -kernel "$cache/vmlinuz" -initrd "$work/initrd" -append "$arguments" \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
        </dev/null | sed -u 's/\r$//' || true

    status=$(tr -dc 0-9 <"$work/status")
    [[ -n $status ]] || { tail -n 20 "$work/console" >&2; die "the guest reported no status"; }
    exit "$status"
}
