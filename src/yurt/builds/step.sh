# A step's side of the talk with `yurt build`. channel.py puts some variables before it.
#
# It sends a line to yurt, and evaluates the line that comes back, which calls the functions below.
yurt_step() {
    [ -e /proc/$$/fd/0 ] || exec </dev/null
    [ -e /proc/$$/fd/1 ] || exec >/dev/null
    [ -e /proc/$$/fd/2 ] || exec 2>/dev/null
    yurt_news="new $#"
    [ -t 1 ] && yurt_news="$yurt_news tty1"
    [ -t 2 ] && yurt_news="$yurt_news tty2"
    [ /proc/$$/fd/1 -ef /proc/$$/fd/2 ] && yurt_news="$yurt_news joined"
    while :; do
        yurt_ask 9<&0 7>&1 8<<-PIPE

		PIPE
        eval "$yurt_reply"
        yurt_news="ended $yurt_status"
    done
}

# yurt writes to descriptor 8 through /proc, and finds the step's stdin at 9 and its stdout at 7.
yurt_ask() {
    # A here-document is a pipe that costs no process, except in bash before 5.1.
    read -r yurt_reply <&8
    yurt_pipe=/proc/$$/fd/8
    if [ ! -p "$yurt_pipe" ]; then
        yurt_pipe=$yurt_folder/$$
        [ -p "$yurt_pipe" ] || "$yurt_mkfifo" "$yurt_pipe" || exit 125
    fi
    { echo "$$ $yurt_news" >"$yurt_requests" && read -r yurt_reply <&8; } 8<>"$yurt_pipe" || exit 125
}

# yurt_join FILE...: in the child, before it becomes the command.
yurt_join() {
    for yurt_file; do echo 0 >"$yurt_file"; done
    echo 1000 >/proc/self/oom_score_adj
}

# yurt_pass_on FILE DESCRIPTOR FIRST_BYTE: output that was held back.
yurt_pass_on() {
    { "$yurt_rm" -f "$yurt_folder/$1" && "$yurt_tail" -c "+$3"; } <"$yurt_folder/$1" >&"$2" || exit
}

# yurt_die SIGNAL: as the compiler did, so that its driver reports the crash.
yurt_die() {
    ulimit -c 0
    kill -"$1" $$
}
