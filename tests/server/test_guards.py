"""Who may ask. The app has no model here, so a request that gets through is answered "Loading model"."""

import pytest
from starlette.testclient import TestClient

from whimbrel.cli.serve import exposure_warning
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.core.errors import StartupError
from whimbrel.server.app import ENDPOINTS, create_app
from whimbrel.serving.registry import ModelRegistry
from whimbrel.serving.settings import ModelSettings, ModelSpec, ServerSettings

PASSED = 503
OPEN = ("/", "/static/{name}", "/health", "/v1/health")
GUARDED = [f"{each.method} {each.path}" for each in ENDPOINTS if each.path not in OPEN]
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}


def app_with(is_local=True, **settings):
    registry = ModelRegistry(ServerSettings(**settings), [ModelSpec(ModelSettings(model="m"))])
    return TestClient(create_app(registry, is_local), base_url="http://127.0.0.1:8000")


def status(app, **headers):
    return app.post("/v1/completions", headers=headers).status_code


@pytest.mark.parametrize("route", [*GUARDED, "GET /nowhere"])
def test_a_key_guards_every_route(route):
    app = app_with(api_key=["first", "second"])
    for headers in ({}, {"authorization": "Bearer firs"}, {"authorization": "first"}, {"x-api-key": b"\xe9"}):
        response = app.request(*route.split(), headers=headers)
        error = response.json()["error"]
        assert response.status_code == 401
        assert "API key" in error if " /api/" in route else error["type"] == "authentication_error"
    for headers in (
        {"authorization": "Bearer first"},
        {"authorization": "bearer second"},
        {"x-api-key": "first"},
        {"api-key": "first"},
    ):
        assert app.request(*route.split(), headers=headers).status_code != 401


def test_the_page_needs_no_key():
    assert app_with(api_key="key").get("/").headers["content-type"].startswith("text/html")


def test_health_is_bare_without_the_key():
    app = app_with(api_key="key")
    assert app.get("/health").json().keys() == {"status", "error"}
    assert "workers" in app.get("/health", headers={"authorization": "Bearer key"}).json()


@pytest.mark.parametrize(
    "host", ["localhost:8000", "LOCALHOST", "127.0.0.1:1234", "[::1]:8000", "chat.localhost", "host.docker.internal"]
)
def test_this_machine_s_names_and_the_server_s_own_page_pass(host):
    assert status(app_with(), host=host) == status(app_with(), host=host, origin=f"http://{host}") == PASSED


@pytest.mark.parametrize("host", ["a.test", "localhost.a.test", "127.0.0.1.a.test:8000", "a.test@localhost", "[", ""])
def test_a_foreign_host_is_refused_on_loopback(host):
    assert status(app_with(), host=host, origin=f"http://{host}") == status(app_with(), host=host) == 403
    assert status(app_with(is_local=False), host=host) == PASSED


@pytest.mark.parametrize("origin", ["https://a.test", "null", "http://localhost:3000", "http://127.0.0.1:8000.a.test"])
def test_a_foreign_origin_is_refused_on_loopback_and_gets_no_cors_elsewhere(origin):
    assert status(app_with(), origin=origin) == 403
    assert "access-control-allow-origin" not in app_with(False).get("/health", headers={"origin": origin}).headers


@pytest.mark.parametrize("allowed", ["https://App.test/", '["https://b.test", "https://app.test"]', "*", '["*"]'])
def test_an_allowed_origin_gets_cors_even_on_its_errors(allowed):
    app, origin = app_with(allowed_origins=allowed, api_key="key"), {"origin": "https://app.test"}
    preflight, refusal = app.options("/tokenize", headers=origin | PREFLIGHT), app.post("/tokenize", headers=origin)
    assert (preflight.status_code, refusal.status_code) == (200, 401)
    assert refusal.headers["access-control-allow-origin"] in ("*", "https://app.test")
    assert status(app, origin="https://other.test") == (401 if "*" in allowed else 403)


@pytest.mark.parametrize("path", ["/llm/v1/completions", "/llm//completions/", "/v1/completions"])
def test_a_root_path_is_taken_off_and_opens_no_way_round_the_key(path):
    app = app_with(root_path="llm/", api_key="key")
    assert app.post(path).status_code == 401
    assert app.post(path, headers={"x-api-key": "key"}).status_code == PASSED
    assert app.get("/llm").url.path == "/llm/"
    assert app.get("/llm/static/main.js").status_code == app.get("http://localhost//static/main.js").status_code == 200


def test_a_proxy_s_name_can_be_allowed():
    app = app_with(allowed_hosts="chat.test")
    assert status(app, host="chat.test") == status(app, origin="https://chat.test") == PASSED


@pytest.mark.parametrize("settings", [{"api_key": ""}, {"api_key": "a b"}, {"allowed_origins": "app.test"}])
def test_a_guard_that_could_never_match_is_refused(settings):
    with pytest.raises(StartupError, match=next(iter(settings)).replace("_", "-")):
        ServerSettings(**settings)


def test_a_public_address_without_a_key_gets_a_warning():
    open_to_all, guarded = ServerSettings(host="0.0.0.0"), ServerSettings(host="0.0.0.0", api_key="key")
    assert "set --api-key" in exposure_warning(open_to_all, ClusterSettings(), has_http=True)
    assert "has no API key" in exposure_warning(open_to_all, ClusterSettings(), has_http=False)
    assert exposure_warning(guarded, ClusterSettings(), has_http=True) is None
    assert "take no API key" in exposure_warning(guarded, ClusterSettings(router_port=7000), has_http=True)
