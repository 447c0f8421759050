# gcc runs this in place of a program of its own, such as cc1. Several gccs may share a build, so
# the one that called is asked for the real program, and a build remembers the answer.
yurt_hide
yurt_name=${0##*/} yurt_real=
if [ -z "${COLLECT_GCC-}" ]; then
    echo "yurt: $0 stands in for the $yurt_name of whichever gcc calls it, and no gcc did;" \
        "unset COMPILER_PATH for 'gcc -print-prog-name'" >&2
    exit 125
fi
yurt_known=${YURT_BUILD:-/dev/null}/$yurt_name
if [ -r "$yurt_known" ]; then
    while IFS=: read -r yurt_driver yurt_real; do
        [ "/proc/$PPID/exe" -ef "$yurt_driver" ] && break
    done <"$yurt_known"
fi
if [ -z "$yurt_real" ]; then
    yurt_driver=$(command -v "$COLLECT_GCC")
    yurt_real=$("$yurt_driver" -print-prog-name="$yurt_name") || exit
    # A gcc that has no collect2 would have run the linker itself.
    [ "$yurt_real" != collect2 ] || yurt_real=$("$yurt_driver" -print-prog-name=ld)
    if [ -w "${yurt_known%/*}/step.sh" ] && [ "/proc/$PPID/exe" -ef "$yurt_driver" ]; then
        printf '%s:%s\n' "$yurt_driver" "$yurt_real" >>"$yurt_known"
    fi
fi
[ -n "${YURT_BUILD-}" ] && [ -r "$YURT_BUILD/step.sh" ] && . "$YURT_BUILD/step.sh" &&
    yurt_step "$yurt_real" "$@"
exec "$yurt_real" "$@"
