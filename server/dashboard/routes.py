"""Serves the pages. Those that need no token are plain files: a script fetches the data, with the token."""

from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse

from zyxc.server.explain.explanation import make_nameless_explanation
from zyxc.server.explain.page import page_policy, render_page, style_source
from zyxc.server.http.app import PLAN, PlanId
from zyxc.server.http.openapi import BY_ID, answers
from zyxc.server.service import Service
from zyxc.server.store.stored_plan import StoredPlan

_OWN, _SWAGGER = ("zyxc.server.dashboard", "."), ("fastapi_offline", "static")
_ASSETS = sorted(
    file.name for file in files(_OWN[0]).iterdir() if file.name.endswith((".css", ".js", ".svg"))
)
_FILES = {
    "/": (*_OWN, "dashboard.html"),
    "/docs": (*_OWN, "docs.html"),
    **{f"/assets/{name}": (*_OWN, name) for name in _ASSETS},
    **{f"/assets/{name}": (*_SWAGGER, name) for name in ("swagger-ui.css", "swagger-ui-bundle.js")},
}
"""By path: a package, a folder of it, and a file there."""
_MEDIA_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}

PUBLIC_PATHS = frozenset({*_FILES, "/openapi.json"})
"""These hold no data, and so need no token."""


def add_pages(app: FastAPI, service: Service) -> None:
    """The app must have been made with `docs_url=None`, since FastAPI's own page needs the internet."""
    for path, place in _FILES.items():
        app.add_api_route(path, _file_sender(*place), include_in_schema=False)

    @app.get(PLAN + "/explain", response_class=HTMLResponse, responses=answers(media="text/html", also=BY_ID))
    def explain_plan(id: PlanId) -> Response:
        """Why the plan is what it is, as the page of `zyxc explain --html`."""
        id = service.plan_id(id)
        plan = StoredPlan.decode(service.plan_file(id).data).plan
        page = render_page(make_nameless_explanation(plan), f"Plan {id[:12]}")
        return HTMLResponse(
            page, headers={**_headers(page_policy(), "no-store"), "Content-Location": f"../{id}/explain"}
        )


def _file_sender(package: str, folder: str, name: str) -> Callable[[], Response]:
    def send_file() -> Response:
        content = files(package).joinpath(folder, name).read_bytes()
        return Response(content, 200, _headers(_policy(), "no-cache"), _MEDIA_TYPES[Path(name).suffix])

    return send_file


def _policy() -> str:
    # The dashboard shows an explanation in a frame, which inherits this policy and brings its own style.
    return (
        f"default-src 'none'; script-src 'self'; style-src 'self' {style_source()}; img-src 'self' data:;"
        " connect-src 'self'; frame-src blob:"
    )


def _headers(policy: str, caching: str) -> dict[str, str]:
    return {
        "Cache-Control": caching,
        "Content-Security-Policy": f"{policy}; base-uri 'none'; form-action 'none'; frame-ancestors 'self'",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }
