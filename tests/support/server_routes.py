"""Every route of a team's server, so that a test of all routes cannot miss a new one."""

from unittest.mock import Mock

from zyxc.server.serve import make_team_app

APP = make_team_app(Mock(), Mock(), None)
ROUTES = [(method, route.path) for route in APP.routes for method in sorted(route.methods - {"HEAD"})]
