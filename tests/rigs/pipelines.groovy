// Runs scripted pipelines for the stand-in controller, each in a thread. Their steps call it back.
// Each line of the input is a build's key and its script, in Base64.
def shell = new GroovyShell()
shell.classLoader.parseClass('package hudson; class AbortException extends IOException { AbortException(String m) { super(m) } }')
shell.classLoader.parseClass('@interface NonCPS {}')
def abort = { String message -> shell.classLoader.loadClass('hudson.AbortException').newInstance(message) }

/** The causes for which agent() retries. */
class Retryable extends InterruptedException {}
class AgentOffline extends IOException {}

def scripts = [:]
System.in.eachLine { line ->
    def (key, encoded) = line.split(' ')
    def source = new String(encoded.decodeBase64(), 'UTF-8')
    def script = (scripts[source] = scripts[source] ?: shell.parse(source).class).newInstance()
    def ask = { String step, String text = '' ->
        def connection = new URL("${args[0]}_step/${key}/${step}").openConnection()
        connection.doOutput = true
        connection.outputStream.write("x${text}".getBytes('UTF-8'))
        def answer = connection.inputStream.getText('UTF-8')
        if (answer == '!interrupted') throw new Retryable()
        if (answer == '!offline') throw new AgentOffline()
        return answer
    }
    script.binding = new Binding(
        agent: {}, nonresumable: {},
        currentBuild: new Object() { String getDescription() { ask('description') ?: null } },
        error: { throw abort(it.toString()) },
        fileExists: { ask('probe') },
        sh: { def status = ask('sh', it.toString()); if (status != '0') throw abort("script returned exit code ${status}") },
        sleep: { Map how -> Thread.sleep(1000 * how.time) },
        node: { String label, Closure body ->
            ask('node', label)
            try { body() } finally { ask('leave') }
        },
        retry: { Map how, Closure body ->
            for (int tries = 1; ; tries++) {
                try {
                    return body()
                } catch (Retryable | AgentOffline lost) {
                    if (tries == how.count) throw lost
                }
            }
        },
    )
    Thread.start {
        try {
            script.run()
            ask('end', 'SUCCESS')
        } catch (Throwable failure) {
            ask('end', failure instanceof Retryable ? 'ABORTED' : "FAILURE ERROR: ${failure.message ?: failure}")
        }
    }
}
