import pytest

from tests.http.wire import PAGE_ORIGIN, post, response

OTHER = "http://other.test"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-any"}


def from_page(origin, site="cross-site"):
    return {"Origin": origin, "Sec-Fetch-Site": site}


def cors_headers(answer):
    return {name[15:]: value for name, value in answer.headers.items() if name.startswith("Access-Control-")}


async def act(app, ctx):
    await ctx.send_json("acted")


@pytest.mark.parametrize("origins", [(), ("localhost",), (PAGE_ORIGIN,)])
async def test_only_the_servers_own_pages_and_other_programs_may_act(scripted, origins):
    server = await scripted(act, cors_origins=origins)
    allowed = [
        {},
        {"Sec-Fetch-Mode": "cors"},  # Node's fetch
        {"Sec-Fetch-Site": "none"},
        {"Origin": server.url},
        from_page("https://behind-a-proxy.test", "same-origin"),
    ]
    refused = [
        from_page(OTHER),
        from_page("http://localhost:3000", "same-site"),
        from_page(server.url),  # the same Host under another scheme, say
        from_page(OTHER) | {"Sec-Fetch-Dest": "document"},  # a form
        {"Sec-Fetch-Site": "cross-site"},
        {"Origin": "null"},
        {"Origin": "localhost"},
        {"Origin": PAGE_ORIGIN + "0"},
        {"Origin": server.url + "0"},
    ]
    for headers in allowed + refused:
        async with server.request("POST", "/script", headers=headers) as answer:
            assert (answer.status, cors_headers(answer)) == (200 if headers in allowed else 403, {}), headers
    async with server.request("OPTIONS", "/script", headers=from_page(OTHER) | PREFLIGHT) as answer:
        error = (await answer.json())["error"]
    assert (error["code"], error["type"], cors_headers(answer)) == (403, "permission_error", {})
    assert "--cors-origins" in error["message"]


@pytest.mark.parametrize(("destination", "status"), [("document", 200), ("image", 403), ("iframe", 403)])
async def test_another_page_may_link_to_a_route_but_not_embed_it(scripted, destination, status):
    server = await scripted()
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
    async with server.request("GET", "/health", headers=headers) as answer:
        assert answer.status == status


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"cors_origins": (PAGE_ORIGIN, OTHER.upper() + "/")}, {}),
        ({"cors_origins": ("*",), "cors_methods": ("*",)}, {"Allow-Methods": "POST"}),
        (
            {"cors_origins": ("*",), "cors_credentials": False, "cors_headers": ("a", "b")},
            {"Allow-Origin": "*", "Allow-Credentials": None, "Allow-Headers": "a, b"},
        ),
    ],
)
async def test_a_preflight_needs_no_key(scripted, settings, expected):
    server = await scripted(act, api_keys=("key",), **settings)
    usual = {
        "Allow-Origin": OTHER,
        "Allow-Credentials": "true",
        "Allow-Methods": "GET, POST, DELETE, OPTIONS",
        "Allow-Headers": "authorization,x-any",
        "Max-Age": "600",
    }
    async with server.request("OPTIONS", "/script", headers=from_page(OTHER) | PREFLIGHT) as answer:
        assert (answer.status, answer.headers["Vary"]) == (204, "Origin")
        assert cors_headers(answer) == {name: value for name, value in (usual | expected).items() if value}
    async with server.request("POST", "/script", headers=from_page(OTHER) | PREFLIGHT) as answer:
        assert answer.status == 401


async def test_a_method_that_is_not_listed_is_refused_even_without_a_preflight(scripted):
    server = await scripted(act, cors_origins=("*",), cors_methods=("get",))
    async with server.request("GET", "/health", headers=from_page(OTHER)) as answer:
        assert answer.status == 200
    async with server.request("POST", "/script", headers=from_page(OTHER)) as answer:
        assert "--cors-methods" in (await answer.json())["error"]["message"]


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        ({}, {}, 200),
        ({"n_predict": 50, "n_probs": 100, "ignore_eos": True}, {}, 200),  # sent in pieces
        ({"stream": True}, {}, 200),
        ({"stream": True}, {"X-Conversation-Id": "page"}, 200),
        ({"prompt": 1}, {}, 400),
        ({}, {"Authorization": "wrong"}, 401),
    ],
)
def test_answers_streams_and_errors_can_be_read_by_a_listed_origin(pinged, body, headers, status):
    body = {"prompt": "a", "n_predict": 2} | body
    with post(pinged, "/completion", body, headers=from_page(PAGE_ORIGIN) | headers) as connection:
        answer = response(connection)
        answer.read()
    assert (answer.status, answer.getheader("Access-Control-Allow-Origin")) == (status, PAGE_ORIGIN)
