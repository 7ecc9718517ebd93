"""Stored responses on a real server. Each request opens a connection to either of two routers."""

REPEATS = 12


def test_every_router_reads_continues_and_deletes_a_stored_response(cluster):
    def respond(**fields):
        body = {"model": "tiny", "max_output_tokens": 16, "temperature": 0} | fields
        return cluster.http.post("/v1/responses", json=body).raise_for_status().json()

    question = {"role": "user", "content": "Hello"}
    follow_up = {"role": "user", "content": "And then?"}
    first = respond(input=[question])
    url = f"/v1/responses/{first['id']}"
    in_full = respond(input=[question, *first["output"], follow_up], store=False)

    for _ in range(REPEATS):
        assert cluster.http.get(url).raise_for_status().json()["output"] == first["output"]
        continued = respond(input=[follow_up], previous_response_id=first["id"], store=False)
        assert continued["usage"]["input_tokens"] == in_full["usage"]["input_tokens"]

    cluster.http.delete(url).raise_for_status()
    assert {cluster.http.get(url).status_code for _ in range(REPEATS)} == {404}
