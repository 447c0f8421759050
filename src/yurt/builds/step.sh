# A step's side of the talk with `yurt build`. shims.py puts hide.sh and some variables before it.
#
# It sends a line to the FIFO `requests`, and evaluates the line that comes back on a FIFO of its
# own, which calls one of the functions below. It returns only if the command is to be no step.
yurt_step() {
    # Not once yurt has died, nor in a PID namespace in which it could not find this process.
    [ "$yurt_listener" -ef "$YURT_BUILD/requests" ] && [ /proc/self -ef /proc/$$ ] || return 0
    yurt_slot=$YURT_BUILD/$$
    [ -p "$yurt_slot" ] || "$yurt_mkfifo" "$yurt_slot" 2>/dev/null || return 0
    [ -e /proc/$$/fd/0 ] || exec </dev/null
    yurt_news="new $#"
    [ -t 1 ] && yurt_news="$yurt_news tty1"
    [ -t 2 ] && yurt_news="$yurt_news tty2"
    [ /proc/$$/fd/1 -ef /proc/$$/fd/2 ] && yurt_news="$yurt_news joined"
    # What a step starts is part of it. Were it another step, each could wait for the other.
    yurt_hide
    [ "${RUSTC_WRAPPER-}" != "$yurt_wrapper" ] || unset RUSTC_WRAPPER
    [ "${CCACHE_PREFIX-}" != "$yurt_wrapper" ] || unset CCACHE_PREFIX
    unset YURT_BUILD
    while :; do
        # Descriptor 9 shows yurt this step's input. The command inherits neither.
        { echo "$$ $yurt_news" 1<>"${yurt_slot%/*}/requests"; read -r yurt_reply <&8; } 9<&0 8<>"$yurt_slot"
        eval "$yurt_reply"
        yurt_news="ended $yurt_status"
    done
}

# yurt_join FILE...: in the child, before it becomes the command.
yurt_join() {
    for yurt_file; do echo 0 >"$yurt_file"; done
    echo 1000 >/proc/self/oom_score_adj
}

# yurt_pass_on N: the held output of descriptor N.
yurt_pass_on() {
    { "$yurt_rm" -f "$yurt_slot.$1" && "$yurt_cat"; } <"$yurt_slot.$1" >&"$1" || exit
}

# yurt_die SIGNAL: as the compiler did, so that its driver reports the crash.
yurt_die() {
    ulimit -c 0
    kill -"$1" $$
}
