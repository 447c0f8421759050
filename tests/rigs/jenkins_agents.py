"""Stand-ins for agent.jar. They take the real one's options, and fail with its words."""

import shutil
import subprocess
from pathlib import Path

from tests.rigs.needs import need, need_programs

ARGS4J = Path("/usr/share/java/args4j.jar")
#: A JVM that lives for seconds spends most of them in its optimising compiler.
GROOVY = ("env", "JAVA_OPTS=-XX:TieredStopAtLevel=1 -XX:+UseSerialGC", "groovy")

#: A `java` that hands the jar to sh.
JAVA = """#!/bin/sh
[ "$1" != -version ] || { echo "openjdk version \\"${FAKE_JAVA:-21}.0.1\\"" >&2; exit; }
while [ "$1" != -jar ]; do shift; done; shift; exec sh "$@"
"""
AGENT = r"""
while [ $# != 0 ]; do
    case $1 in -url) url=$2 ;; -name) name=$2 ;; -secret) read -r secret <"${2#@}" ;; esac
    shift
done
get() { busybox wget -qO- "$@"; }
proof=$(printf %s "$secret" | busybox sha256sum | busybox cut -c1-64)
while sleep 0.2; do
    if ! said=$(get "${url}login" 2>&1); then
        echo "INFO: ${url}login is not ready: ${said##*HTTP/1.1 }"
    elif ! get --header='Upgrade: websocket' "${url}wsagents/" 2>/dev/null; then
        echo 'INFO: Failed to connect: Handshake error.'
    else
        get "${url}_channel/$name?proof=$proof" | while read -r step script; do
            ( output=$(echo "$script" | busybox base64 -d | sh -e 2>&1 </dev/stdin); status=$?
              until get --post-data="x$output" "${url}_result/$step?status=$status"; do sleep 0.2; done ) &
        done
    fi
done
"""
#: From before May 2024.
OLD_AGENT = """
echo '"-noReconnectAfter" is not a valid option' >&2
echo 'java -jar agent.jar [options...]' >&2
busybox seq -f ' -option%g : what it does' 60 >&2 || busybox seq 60 >&2
"""
_SOURCE = """
import java.io.*;
import java.net.*;
import java.security.*;
import java.security.cert.CertificateFactory;
import java.util.*;
import javax.net.ssl.*;
import org.kohsuke.args4j.*;

public class Agent {
    @Option(name = "-url", required = true) String url;
    @Option(name = "-name", required = true) String name;
    @Option(name = "-secret", required = true) String secret;
    @Option(name = "-cert") List<String> certificates = new ArrayList<>();
    @Option(name = "-webSocket", depends = "-url") boolean webSocket;
    @Option(name = "-workDir") File workDir;
    @Option(name = "-noReconnectAfter") String patience;

    public static void main(String[] words) throws Exception {
        Agent agent = new Agent();
        try {
            new CmdLineParser(agent).parseArgument(words);
        } catch (CmdLineException refusal) {
            System.err.println(refusal.getMessage());
            return;
        }
        agent.connect();
    }

    void connect() throws Exception {
        if (!certificates.isEmpty()) trust();
        byte[] digest = MessageDigest.getInstance("SHA-256").digest(secret.getBytes());
        String proof = HexFormat.of().formatHex(digest);
        while (true) {
            try {
                new URL(url + "login").openStream().close();
                serve(url, new URL(url + "_channel/" + name + "?proof=" + proof).openStream());
            } catch (IOException error) {
                System.err.println("INFO: " + url + "login is not ready");
                error.printStackTrace();
            }
            Thread.sleep(1000);
        }
    }

    void trust() throws Exception {
        KeyStore store = KeyStore.getInstance(KeyStore.getDefaultType());
        store.load(null);
        CertificateFactory reader = CertificateFactory.getInstance("X.509");
        for (String text : certificates) {
            InputStream pem = new ByteArrayInputStream(text.getBytes());
            store.setCertificateEntry("ca-" + store.size(), reader.generateCertificate(pem));
        }
        TrustManagerFactory trusted = TrustManagerFactory.getInstance("PKIX");
        trusted.init(store);
        SSLContext context = SSLContext.getInstance("TLS");
        context.init(null, trusted.getTrustManagers(), null);
        HttpsURLConnection.setDefaultSSLSocketFactory(context.getSocketFactory());
    }

    static void serve(String url, InputStream channel) throws Exception {
        BufferedReader steps = new BufferedReader(new InputStreamReader(channel));
        for (String line; (line = steps.readLine()) != null; ) {
            String[] step = line.split(" ");
            String script = new String(Base64.getDecoder().decode(step[1]));
            Process shell = new ProcessBuilder("sh", "-ec", script).redirectErrorStream(true).start();
            String output = new String(shell.getInputStream().readAllBytes()).stripTrailing();
            URL result = new URL(url + "_result/" + step[0] + "?status=" + shell.waitFor());
            URLConnection reply = result.openConnection();
            reply.setDoOutput(true);
            reply.getOutputStream().write(("x" + output).getBytes());
            reply.getInputStream().close();
        }
    }
}
"""


def real_jar_and_runtime(folder):
    """An agent in Java, and this machine's Java cut down to a folder that can be moved."""
    need_programs("javac", "jar", "jlink")
    need(ARGS4J.exists(), "args4j, with which the real agent reads its options")
    shutil.unpack_archive(ARGS4J, folder / "classes", "zip")
    (folder / "Agent.java").write_text(_SOURCE)
    script = """
        javac -cp classes -d classes Agent.java
        jar --create --file=agent.jar --main-class=Agent -C classes Agent.class -C classes org
        jlink --add-modules=java.base,jdk.crypto.ec --no-header-files --output=jre
    """
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True)
    return folder / "agent.jar", folder / "jre"
