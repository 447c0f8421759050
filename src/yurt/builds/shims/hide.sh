# Takes yurt's folder out of gcc's search path, so that what runs next finds the real programs.
yurt_hide() {
    case ${COMPILER_PATH-} in */yurt-shims/*) ;; *) return 0 ;; esac
    yurt_rest=$COMPILER_PATH: yurt_list=
    while [ -n "$yurt_rest" ]; do
        yurt_entry=${yurt_rest%%:*} yurt_rest=${yurt_rest#*:}
        case $yurt_entry in */yurt-shims/*) ;; *) yurt_list=$yurt_list:$yurt_entry ;; esac
    done
    COMPILER_PATH=${yurt_list#:}
    [ -n "$COMPILER_PATH" ] || unset COMPILER_PATH
}
