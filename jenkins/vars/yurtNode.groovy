/**
 * Runs the body on a worker of its own, made by `yurt serve`.
 *
 *     yurtNode(image: 'internal/js:14', memory: '4GB') { sh 'npm test' }
 *
 * Takes worker, image, memory, memory_max, cpu and one_per_node; vars, a map; constraints and
 * services, lists; and attempts, the most workers to try when one is lost or runs out of memory.
 */
def call(Map request = [:], Closure body) {
    String wishes = wishesIn(request)
    retry(count: (request.attempts ?: 3) as int, conditions: [agent(), nonresumable()]) {
        // With the id, no other build can take this one's node.
        String id = UUID.randomUUID().toString()
        try {
            node("yurt,id=${id}${wishes}".toString()) { withProbe(body) }
        } catch (InterruptedException interruption) {
            // yurt refuses by cancelling the queue item, which agent() would take for a lost agent.
            String refusal = refusalIn(currentBuild.description, id)
            if (refusal) {
                error refusal
            }
            throw interruption
        }
    }
}

/** Jenkins may read a killed step's status just before yurt ends the agent, and would not retry. */
def withProbe(Closure body) {
    try {
        return body()
    } catch (hudson.AbortException failure) {
        sleep time: 2, unit: 'SECONDS'
        fileExists '.'  // On a dead agent this throws what agent() does retry.
        throw failure
    }
}

@NonCPS
String refusalIn(String description, String id) {
    def line = (description ?: '').readLines().find { it.startsWith("yurt: no worker for yurt,id=${id}") }
    return line?.replace(",id=${id}", '')
}

@NonCPS
String wishesIn(Map request) {
    def parts = ['']
    request.each { key, value ->
        if (key == 'vars') {
            value.each { name, text -> parts << "var.${escape(name)}=${escape(text)}" }
        } else if (key == 'constraints' || key == 'services') {
            [value].flatten().each { text -> parts << "${key[0..-2]}=${escape(text)}" }
        } else if (key != 'attempts' && value != null) {
            parts << "${escape(key)}=${escape(value)}"
        }
    }
    return parts.join(',')
}

@NonCPS
String escape(value) {
    return URLEncoder.encode(value.toString(), 'UTF-8').replace('+', '%20').replace('%2F', '/').replace('%3A', ':')
}
