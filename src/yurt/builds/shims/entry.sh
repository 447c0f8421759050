# The end of the script that a shim sources. It fails where the command is to run as it is: once yurt
# has died, and where yurt could not find this process or look into it.
[ -p "$yurt_requests" ] && [ /proc/self -ef /proc/$$ ] && [ -O "$YURT_BUILD" ] || return
[ "${yurt_requests%/*}/$yurt_witness" -ef "$YURT_BUILD" ] || return
# What a step starts is part of it. Were it another step, each could wait for the other.
yurt_hide
[ "${RUSTC_WRAPPER-}" != "$yurt_wrapper" ] || unset RUSTC_WRAPPER
unset YURT_BUILD
