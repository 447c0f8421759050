/**
 * Runs the body on a worker of its own, made by `yurt serve`.
 *
 *     yurtNode(image: 'internal/js:14', memory: '4GB') { sh 'npm test' }
 *
 * Takes worker, image, memory, memory_max, cpu and one_per_node; vars, a map; constraints, a list;
 * and attempts, the most workers to try when one is lost or runs out of memory.
 */
def call(Map request = [:], Closure body) {
    String label = labelFor(request)
    retry(count: (request.attempts ?: 3) as int, conditions: [agent(), nonresumable()]) {
        // With the id, no other build can take this one's node.
        node("${label},id=${UUID.randomUUID().toString()}".toString(), body)
    }
}

@NonCPS
String labelFor(Map request) {
    def parts = ['yurt']
    request.each { key, value ->
        if (key == 'vars') {
            value.each { name, text -> parts << "var.${escape(name)}=${escape(text)}" }
        } else if (key == 'constraints') {
            [value].flatten().each { text -> parts << "constraint=${escape(text)}" }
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
