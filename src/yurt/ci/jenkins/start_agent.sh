# Starts an agent, in a folder that has agent.jar and any ca-N.pem. It changes no variable
# that the build inherits, such as PATH or JAVA_HOME.

# Through a descriptor, so that the secret is in no argument, file or build's environment.
exec 3<<END
$JENKINS_SECRET
END
unset JENKINS_SECRET

# Prints the first Java that runs here and is new enough. An archive unpacks to a folder of its own.
find_java() (
    set +e
    problem='there is no Java' && set --
    for home in "${YURT_JAVA_GLIBC-}" "${YURT_JAVA_MUSL-}"; do
        [ -z "$home" ] || set -- "$@" "$home"/bin/java "$home"/*/bin/java
    done
    for java in "$@" "$(command -v java)"; do
        [ -e "$java" ] || continue
        if said=$("$java" -version 2>&1); then
            version=${said#*version \"} && version=${version#1.} && version=${version%%[!0-9]*}
            [ "${version:-99}" -lt "${YURT_LEAST_JAVA:-0}" ] || { echo "$java" && exit; }
            problem="$java is Java $version, and this Jenkins needs $YURT_LEAST_JAVA"
        else
            case $problem in *needs*) ;; *) problem="$java does not run here: ${said%%
*}" ;; esac
        fi
    done
    echo "yurt: no usable Java: $problem" >&2
    exit 1
)

set -- "$(find_java)"
[ -n "$1" ] || exit 1
unset YURT_JAVA_GLIBC YURT_JAVA_MUSL YURT_LEAST_JAVA
set -- "$1" -Xmx$((YURT_AGENT_MEMORY_MB / 2))m -XX:+UseSerialGC -jar "$PWD/agent.jar"
# The agent's parser, args4j, replaces a word @FILE by one word for each line of that file. That suits
# the secret, which is one line. A certificate has many, so it is given as text.
for yurt_file in "$PWD"/ca-*.pem; do
    [ ! -e "$yurt_file" ] || set -- "$@" -cert "$(cat "$yurt_file")"
done
exec "$@" -url "$JENKINS_URL/" -name "$JENKINS_AGENT_NAME" -secret @/dev/fd/3 -webSocket \
    -workDir "$PWD" -noReconnectAfter 10m
