# Runs before start_agent.sh for a permanent agent, which is sent no files. It makes agent.jar in the
# member's data folder, and a ca-N.pem from each $YURT_CA_N.

cd "$YURT_DATA_DIR"
rm -f agent.jar ca.crt ca-[0-9]*.pem
yurt_number=0
while eval "yurt_pem=\${YURT_CA_$yurt_number-}" && [ -n "$yurt_pem" ]; do
    printf '%s\n' "$yurt_pem" >"ca-$yurt_number.pem"
    printf '%s\n' "$yurt_pem" >>ca.crt
    unset "YURT_CA_$yurt_number"
    yurt_number=$((yurt_number + 1))
done

yurt_url=$JENKINS_URL/jnlpJars/agent.jar
if [ -e /usr/share/jenkins/agent.jar ]; then
    cp /usr/share/jenkins/agent.jar .
elif command -v curl >/dev/null; then
    # --cacert replaces the image's own authorities, which may be the ones that `agent_url` needs.
    { [ -e ca.crt ] && curl -fsLo agent.jar --cacert ca.crt "$yurt_url"; } ||
        curl -fsSLo agent.jar "$yurt_url"
else
    # BusyBox's wget does not have this option.
    { [ -e ca.crt ] && wget -qO agent.jar --ca-certificate=ca.crt "$yurt_url" 2>/dev/null; } ||
        wget -qO agent.jar "$yurt_url"
fi

