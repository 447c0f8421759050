"""What the API does with a parameter that it would not read."""

import json

from tests.rigs.http import request

REFUSED = {
    "/api/runs?stauts=failed": "unknown parameter 'stauts'; did you mean 'status'?",
    "/api/runs?status=failed&status=paused": "more than once",
    "/api/runs/1?run=2": "this route takes none",
    "/api/sizes?project=shop": "name the job",
    "/metrics?format=text": "this route takes none",
    "/v1/scale/status?lastest=true": "did you mean 'latest'?",
    "/v1/system/metrics?format=statsd": "json or prometheus",
}


def test_it_is_refused_and_the_described_ones_are_not(work):
    url = work.serve().url
    for path, cause in REFUSED.items():
        reply = request("GET", url + path)
        text = json.loads(reply.text)["error"] if path.startswith("/api/") else reply.text
        assert (reply.status, cause in text) == (400, True), (path, text)
    assert request("GET", f"{url}/api/nothing?a=1").status == 404
    assert request("GET", f"{url}/v1/system/metrics?format=prometheus").status == 200
    for path, route in request("GET", f"{url}/api/openapi.json").json["paths"].items():
        names = [each["name"] for each in route["get"]["parameters"] if each["in"] == "query"]
        query = "&".join(f"{name}=" for name in names)
        assert "unknown" not in request("GET", f"{url}{path.format(run=1)}?{query}").text
