"""Many servers and workers on one PostgreSQL database. Every module here needs the extra `team`."""

from importlib.util import find_spec

from zyxc.compiler.ir.errors import ServiceError

if not all(map(find_spec, ("procrastinate", "psycopg", "psycopg_pool"))):
    raise ServiceError("--database needs PostgreSQL's driver and procrastinate: install zyxc[team]")
