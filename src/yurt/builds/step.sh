# A step's side of the talk with `yurt build`. shims.py puts hide.sh and some variables before it.
#
# It sends a line to the FIFO `requests`, and evaluates the line that comes back, which calls the
# functions below. It returns only if the command is to run as it is.
yurt_step() {
    # Not once yurt has died, nor where it could not find this process or look into it.
    [ "$yurt_listener" -ef "$YURT_BUILD/requests" ] && [ /proc/self -ef /proc/$$ ] || return 0
    [ -O "$YURT_BUILD" ] || return 0
    yurt_folder=$YURT_BUILD
    [ -e /proc/$$/fd/0 ] || exec </dev/null
    yurt_news="new $#"
    [ -t 1 ] && yurt_news="$yurt_news tty1"
    [ -t 2 ] && yurt_news="$yurt_news tty2"
    [ /proc/$$/fd/1 -ef /proc/$$/fd/2 ] && yurt_news="$yurt_news joined"
    # What a step starts is part of it. Were it another step, each could wait for the other.
    yurt_hide
    # ccache makes a step of each miss. A hit would teach a size far too small.
    [ "${1##*/}:${CCACHE_PREFIX-}" != "ccache:$yurt_wrapper" ] || return 0
    [ "${RUSTC_WRAPPER-}" != "$yurt_wrapper" ] || unset RUSTC_WRAPPER
    [ "${CCACHE_PREFIX-}" != "$yurt_wrapper" ] || unset CCACHE_PREFIX
    unset YURT_BUILD
    while :; do
        yurt_ask 9<&0 8<<-PIPE

		PIPE
        eval "$yurt_reply"
        yurt_news="ended $yurt_status"
    done
}

# yurt writes to descriptor 8 through /proc, and looks at the step's input at 9.
yurt_ask() {
    # A here-document is a pipe that costs no process, except in bash before 5.1.
    read -r yurt_reply <&8
    yurt_pipe=/proc/$$/fd/8
    if [ ! -p "$yurt_pipe" ]; then
        yurt_pipe=$yurt_folder/$$
        [ -p "$yurt_pipe" ] || "$yurt_mkfifo" "$yurt_pipe" || exit 125
    fi
    { echo "$$ $yurt_news" 1<>"$yurt_folder/requests"; read -r yurt_reply <&8; } 8<>"$yurt_pipe"
}

# yurt_join FILE...: in the child, before it becomes the command.
yurt_join() {
    for yurt_file; do echo 0 >"$yurt_file"; done
    echo 1000 >/proc/self/oom_score_adj
}

# yurt_pass_on FILE DESCRIPTOR: output that was held back.
yurt_pass_on() {
    { "$yurt_rm" -f "$yurt_folder/$1" && "$yurt_cat"; } <"$yurt_folder/$1" >&"$2" || exit
}

# yurt_die SIGNAL: as the compiler did, so that its driver reports the crash.
yurt_die() {
    ulimit -c 0
    kill -"$1" $$
}
