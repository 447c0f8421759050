# Takes yurt's folders out of the search paths, so that what runs next finds the real programs.
yurt_hide() {
    case ${PATH-} in */yurt-shims/*)
        yurt_without_shims "$PATH"
        PATH=$yurt_list
        ;;
    esac
    case ${COMPILER_PATH-} in */yurt-shims/*)
        yurt_without_shims "$COMPILER_PATH"
        COMPILER_PATH=$yurt_list
        [ -n "$yurt_list" ] || unset COMPILER_PATH
        ;;
    esac
}

yurt_without_shims() {
    yurt_rest=$1: yurt_list=
    while [ -n "$yurt_rest" ]; do
        yurt_entry=${yurt_rest%%:*} yurt_rest=${yurt_rest#*:}
        case $yurt_entry in */yurt-shims/*) ;; *) yurt_list=$yurt_list:$yurt_entry ;; esac
    done
    yurt_list=${yurt_list#:}
}
